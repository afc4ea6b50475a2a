//! What a user must know or do before the command that `fit` prints.

use std::path::Path;

use super::search::Choice;
use crate::archive::manifest::shell_line;
use crate::estimate::Question;
use crate::model::ModelRef;
use crate::model::reference::Kind;
use crate::util::units::size;

/// The model itself, or a folder that is to hold it in that many bits.
pub fn copy_to_run(model: &ModelRef, bits: Option<usize>) -> ModelRef {
    let name = Path::new(&model.name).file_name().unwrap_or_default().to_string_lossy();
    let name = match (bits, name.trim_end_matches(".json")) {
        (Some(bits), name) => format!("./{name}-{bits}bit"),
        (None, name) if model.is_only_a_shape() => format!("./{name}"),
        (None, _) => return model.clone(),
    };
    ModelRef { kind: Kind::Folder(name.clone().into()), name }
}

pub fn before_the_command(
    question: &Question,
    model: &ModelRef,
    bits: Option<usize>,
    choice: &Choice,
) -> Vec<String> {
    let (mut notes, folder) = (Vec::new(), copy_to_run(model, bits).name);
    let group = question.subject.overrides.group_size.map(|it| it.to_string());
    let own_copy = || {
        let in_bits = bits.map(|bits| format!(" in {bits} bits")).unwrap_or_default();
        let in_groups =
            group.as_ref().map(|size| format!(" and groups of {size}")).unwrap_or_default();
        format!(
            "Put the folder or hub id of your copy of the model{in_bits}{in_groups} in place of {folder}."
        )
    };
    if model.is_only_a_shape() {
        notes.push(own_copy());
    } else if bits.is_some() && question.subject.config().is_some_and(|it| it.is_quantized()) {
        // mlx_lm.convert would copy such weights as they are, without a word.
        notes.push(own_copy());
        notes.push(format!(
            "{model} is quantized already, and mlx-lm cannot quantize it again. To ask about it as it is, drop --bits."
        ));
    } else if let Some(bits) = bits {
        let bits = bits.to_string();
        let mut words = vec![
            "mlx_lm.convert",
            "--hf-path",
            &model.name,
            "--mlx-path",
            &folder,
            "-q",
            "--q-bits",
            &bits,
        ];
        words.extend(group.iter().flat_map(|size| ["--q-group-size", size]));
        notes.push(format!("First quantize it, with `{}`.", shell_line(&words)));
    }
    if choice.is_slow {
        let held = size(choice.trace.runtime_bytes);
        notes.push(format!("The other layers run on the CPU, which is slow, and the host must have {held} for them."));
    }
    let hint = choice.prediction.wired_limit_hint(&choice.trace);
    notes.extend(hint.map(|it| format!("It would fit after `{it}`.")));
    notes
}
