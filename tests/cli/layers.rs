//! No import points back up the order that `docs/architecture.md` gives.

use regex::Regex;

use crate::support::*;

#[test]
fn each_folder_imports_only_those_below_it() {
    let docs = std::fs::read_to_string(in_repository("docs/architecture.md")).unwrap();
    let rows = docs.lines().filter_map(|line| line.strip_prefix("| `")?.split(" | ").next());
    let folder = Regex::new(r"(\w+)/`").unwrap();
    let order: Vec<_> =
        rows.flat_map(|row| folder.captures_iter(row)).map(|it| it[1].to_owned()).collect();
    let (desk, path) = (Desk::new(), Regex::new(r"crate::(\w+|\{[^}]*\})").unwrap());
    desk.copy(&in_repository("src"), "src");
    for file in desk.files("src") {
        let Some((own, _)) = file.split_once('/') else { continue };
        let place =
            order.iter().position(|it| it == own).unwrap_or_else(|| panic!("no row for {own}"));
        for found in path.captures_iter(&desk.read(&format!("src/{file}"))) {
            for name in found[1].split(|c: char| !c.is_alphanumeric()) {
                assert!(!order[..place].iter().any(|it| it == name), "{file} imports {name}");
            }
        }
    }
}
