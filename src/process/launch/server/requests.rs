//! The prompt of each request, which no cache may serve unless the plan says so.

use serde_json::{Value, json};

#[derive(Clone)]
pub enum Prompts {
    Text(String),
    /// With the number of tokens that a slot holds before them.
    Ids(Vec<u32>, usize),
}

impl Prompts {
    /// The first request has the prompt that every arm gets, and each other has one of its own.
    pub fn of_request(&self, number: usize) -> Value {
        match self {
            Self::Text(text) => json!(own_text(text, number)),
            Self::Ids(ids, _) => {
                let own = ids.iter().cycle().skip(number).take(ids.len());
                self.history(number).iter().chain(own).copied().collect()
            }
        }
    }

    /// The earlier turns of that request.
    pub fn history(&self, number: usize) -> Vec<u32> {
        let Self::Ids(ids, cached) = self else { return Vec::new() };
        ids.iter().rev().cycle().skip(number).take(*cached).copied().collect()
    }
}

/// It opens with its number, last digit first, in place of about as many tokens.
fn own_text(prompt: &str, number: usize) -> String {
    if number == 0 {
        return prompt.into();
    }
    let opening: String = number.to_string().chars().rev().collect();
    let words = prompt.match_indices(' ').map(|(at, _)| at);
    let rest = words.take_while(|at| *at < prompt.len() / 2).take(opening.len()).last();
    format!("{opening}{}", &prompt[rest.unwrap_or(0)..])
}
