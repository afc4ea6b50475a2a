use std::path::Path;

use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::problem::{Problem, Recipe};
use super::{controls, oracle, scan};
use crate::archive::sample::Measured;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::architecture::ScanShape;
use crate::checkpoint::encoding::Dtype;
use crate::engine::cpu::Cpu;
use crate::engine::{Engine, EngineKind, ScanInput, with_engine};
use crate::model::Model;
use crate::model::arm::{self, Arm, Blocks, Scanner};
use crate::prompt;
use crate::report::outputs::{Likeness, compare};
use crate::sweep::prepare::{DEFAULT_GENERATE, DEFAULT_TOKENS};
use crate::worker::{decode, protocol};

#[test]
fn the_controls_are_right_but_for_their_mistakes() {
    for (case, recipe) in scan::cases() {
        let problem = Problem::new(recipe, 7);
        let (outputs, state) =
            controls::solve(&problem, None).errors_against(&oracle::solve(&problem));
        assert!(outputs.max(state) < 1e-10, "{case}: {outputs} {state}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_split_into_blocks_gives_the_same_outputs_and_state(
        lengths in prop::collection::vec(1..70usize, 1..6),
        chunk_size in 1..80usize,
        (groups, in_group, head_size, state_size, batch) in (1..4usize, 1..4usize, 1..35usize, 1..20usize, 1..3usize),
        seed: u64,
    ) {
        let shape = ScanShape { heads: groups * in_group, groups, head_size, state_size, ..scan::PLAIN.shape };
        let problem = Problem::new(Recipe { shape, batch, carried: 0, tokens: lengths.iter().sum(), ..scan::PLAIN }, seed);
        let parts: Vec<_> = lengths.iter().scan(0, |end, len| { *end += len; Some(*end - len..*end) }).collect();
        let strategy = arm::Strategy::new(Arm::Chunked, chunk_size, None);
        let found = with_engine!(EngineKind::default(), Dtype::F32, None, engine => scan::solve(&engine, &problem, strategy, &parts));
        let (outputs, state) = found.unwrap().errors_against(&oracle::solve(&problem));
        prop_assert!(outputs.max(state) < scan::TOLERANCE, "{outputs} {state}");
    }
}

/// The chunked scan, but each chunk of a prompt starts from an empty state.
struct Forgetful(usize);

impl Scanner<Cpu> for Forgetful {
    fn scan(
        &mut self,
        engine: &Cpu,
        input: ScanInput<Cpu>,
        state: &mut <Cpu as Engine>::Tensor,
    ) -> Result<<Cpu as Engine>::Tensor> {
        let (tokens, shape) = (input.tokens, input.shape);
        let mut scan = engine.begin_scan(input)?;
        for first in (0..tokens).step_by(self.0) {
            if first > 0 {
                *state = engine.tensor(
                    vec![0.0; shape.inner() * shape.state_size],
                    shape.head_size,
                    Dtype::F32,
                )?;
            }
            engine.scan_block(&mut scan, first..tokens.min(first + self.0), state)?;
        }
        engine.end_scan(scan)
    }
}

#[test]
fn dropping_the_state_between_chunks_fails_the_demo_sweeps_output_check() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("assets/demo");
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let (model, chunk) = (
        Model::load(Cpu::new().unwrap(), &checkpoint).unwrap(),
        checkpoint.architecture.chunk_size,
    );
    let request =
        prompt::Request { folder, file: None, lengths: DEFAULT_TOKENS.into(), whole: Vec::new() };
    for prompt in prompt::tokenize(&request).unwrap() {
        let run = |scanner: &mut dyn Scanner<Cpu>| {
            let mut session = model.session(prompt.ids.len() + DEFAULT_GENERATE);
            let logits = session.feed(&prompt.ids, None, None, scanner).unwrap();
            let top_two = decode(&mut session, &logits, DEFAULT_GENERATE, scanner).unwrap();
            let generated: Vec<_> = top_two.iter().map(|step| step.ids[0]).collect();
            (
                Measured {
                    output_sha256: Some(protocol::ids_sha256(&generated)),
                    generated,
                    top_two,
                    ..Measured::default()
                },
                logits,
            )
        };
        let chunked = |size| Blocks::new(arm::Strategy::new(Arm::Chunked, size, None));
        let (reference, logits) = run(&mut chunked(2 * chunk + 1));
        let judge = |(other, its_logits): (Measured, Vec<f32>)| {
            compare(&reference, &other, Some((&logits, &its_logits))).result
        };
        assert_eq!(judge(run(&mut chunked(chunk))), Likeness::Same);
        assert_eq!(
            judge(run(&mut Forgetful(chunk))),
            Likeness::Differs,
            "{} tokens",
            prompt.ids.len()
        );
    }
}
