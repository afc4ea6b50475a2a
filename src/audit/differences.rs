//! Where a stored value departs from the one that was derived again.

use serde::Serialize;
use serde_json::Value;

/// Each is the field's path, and then the two values.
pub fn between(stored: &impl Serialize, derived: &impl Serialize) -> Vec<String> {
    apart_from(&[], stored, derived)
}

/// The same, but for the fields of any of these names.
pub fn apart_from(
    skipped: &[&str],
    stored: &impl Serialize,
    derived: &impl Serialize,
) -> Vec<String> {
    // Through text, so that a float is compared as it is stored.
    let as_stored = |text: serde_json::Result<String>| {
        text.and_then(|it| serde_json::from_str(&it)).unwrap_or_default()
    };
    let (stored, derived): (Value, Value) =
        (as_stored(serde_json::to_string(stored)), as_stored(serde_json::to_string(derived)));
    let mut found = Vec::new();
    walk("", &stored, &derived, skipped, &mut found);
    found
}

/// Fields that only `derived` has are a later version's, and are passed over.
fn walk(path: &str, stored: &Value, derived: &Value, skipped: &[&str], found: &mut Vec<String>) {
    match (stored, derived) {
        _ if stored == derived => {}
        (Value::Object(fields), Value::Object(_)) => {
            for (key, value) in fields.iter().filter(|(key, _)| !skipped.contains(&key.as_str())) {
                walk(&format!("{path}.{key}"), value, &derived[key], skipped, found);
            }
        }
        (Value::Array(items), Value::Array(others)) if items.len() == others.len() => {
            for (index, (item, other)) in items.iter().zip(others).enumerate() {
                walk(&format!("{path}[{index}]"), item, other, skipped, found);
            }
        }
        _ => {
            let short = |value: &Value| value.to_string().chars().take(80).collect::<String>();
            found.push(format!(
                "{} is {}, but is {}",
                path.trim_start_matches('.'),
                short(stored),
                short(derived)
            ));
        }
    }
}
