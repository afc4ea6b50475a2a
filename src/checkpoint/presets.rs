//! The shapes of published models, for `synth` and `estimate`.

use super::config::Config;

macro_rules! presets {
    ($($name:literal)*) => {
        pub const NAMES: &[&str] = &[$($name),*];
        const TEXTS: &[&str] = &[$(include_str!(concat!("../../assets/presets/", $name, ".json"))),*];
    };
}

presets!(
    "nemotron-3-nano-30b-a3b" "nemotron-h-8b" "granite-4.0-h-350m" "mamba2-130m" "qwen3.5-35b-a3b"
    "qwen3.5-27b"
);

pub fn config(name: &str) -> Option<Config> {
    let index = NAMES.iter().position(|it| it.eq_ignore_ascii_case(name))?;
    Config::parse(name.as_ref(), TEXTS[index]).ok()
}
