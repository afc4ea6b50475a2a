//! The default prompt: seeded sentences, varied enough to reach different experts.

use fastrand::Rng;

const OPENINGS: &str = "In most cases|After 12 attempts|By default|On the third day|When the buffer is full|\
    Unless told otherwise|Before the winter of 1847|For a fee of 35 pounds|At the end of each line|\
    If no name is given|To everyone's surprise|Under heavy load|Two hours later|As a rule|\
    While the river was high|In version 2.4|Without a word|Once the file is closed|Far to the north";
const SUBJECTS: &str = "the function|an old ferryman|each worker thread|the committee|a small grey heron|\
    the parser|our neighbour|the second method|a visiting chemist|this class|the night train|\
    every new object|the orchestra|a cautious investor|the server|her youngest pupil|the compiler|\
    a retired judge|the harvest crew|the main module|an honest baker|the telescope|a stray signal";
const VERBS: &str = "returns|measures|ignores|carries|rewrites|counts|borrows|describes|checks|hides|sorts|\
    repairs|copies|questions|raises|paints|stores|divides|follows|sells|converts|remembers|opens";
const OBJECTS: &str = "a list of strings|the price of copper|seven wooden boxes|the current value|\
    a map of the coast|all remaining arguments|the first chapter|an empty dictionary|a bowl of plums|\
    the square root of 289|every open socket|the patient's pulse|a letter from Lisbon|the last error|\
    three kinds of moss|the shortest path|a tune in D minor|the default encoding|half of the estate";
const ENDINGS: &str = ".|, and then waits.| (but only once).|; nobody knows why.| in reverse order.|\
    , which takes about 40 seconds.| for later use.|, as the law requires.| with great care.|\
    , or so the manual says.| until the light fails.|, even if it is empty.| at no extra cost.\n\n";

/// The same sentences every time, so that a longer text starts with every shorter one.
pub struct Sentences {
    rng: Rng,
    parts: [Vec<&'static str>; 5],
}

impl Sentences {
    pub fn new() -> Self {
        let parts =
            [OPENINGS, SUBJECTS, VERBS, OBJECTS, ENDINGS].map(|list| list.split('|').collect());
        Self { rng: Rng::with_seed(1), parts }
    }

    /// Adds to `text` until it has at least `bytes`.
    pub fn extend(&mut self, text: &mut String, bytes: usize) {
        while text.len() < bytes {
            let [opening, subject, verb, object, ending] =
                self.parts.each_ref().map(|list| list[self.rng.u32(..list.len() as u32) as usize]);
            let gap = if text.is_empty() || text.ends_with('\n') { "" } else { " " };
            *text += &format!("{gap}{opening}, {subject} {verb} {object}{ending}");
        }
    }
}
