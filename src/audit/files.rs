//! The files against their checksums, with the cause where the trip to the reviewer is to blame.

use crate::archive::checksums::{self, FILE, Sums};
use crate::archive::{Archive, LOGS};
use crate::util::files;
use crate::util::units::counted;

fn listed(archive: &Archive) -> Option<Sums> {
    archive.read(FILE).map(|bytes| checksums::parse(&String::from_utf8_lossy(&bytes)))
}

/// If there are files that differ from their checksums, and CRLF line ends are all that differs.
pub fn changed_line_ends(archive: &Archive, actual: &Sums) -> Option<String> {
    let listed = listed(archive)?;
    let changed: Vec<_> = listed
        .iter()
        .filter(|(name, hash)| actual.get(*name).is_some_and(|it| it != *hash))
        .collect();
    let matches_with_lf = |(name, hash): &(&String, &String)| {
        let text = archive.read(name).and_then(|bytes| String::from_utf8(bytes).ok());
        text.is_some_and(|text| files::sha256(text.replace("\r\n", "\n")) == **hash)
    };
    (!changed.is_empty() && changed.iter().all(matches_with_lf)).then(|| {
        format!(
            "{} have CRLF line ends where the checksums have LF, and differ in nothing else. Git's \
             core.autocrlf does that to an archive that has lost its .gitattributes: clone again with \
             `git clone -c core.autocrlf=false`",
            counted(changed.len(), "file")
        )
    })
}

pub fn against_checksums(archive: &Archive, actual: &Sums) -> Vec<String> {
    let Some(listed) = listed(archive) else {
        return vec![format!("{FILE} is missing: the sweep was cut off, or the file was removed")];
    };
    let mut findings = Vec::new();
    let has_logs = |sums: &Sums| sums.keys().any(|name| name.starts_with(LOGS));
    if has_logs(&listed) && !has_logs(actual) {
        findings.push(
            "every log is missing. If the archive came through git, a .gitignore may have left out `*.log`: \
             its author can add them with `git add --force`"
                .into(),
        );
    }
    for (name, hash) in listed.iter().filter(|(name, _)| checksums::covers(name)) {
        match actual.get(name) {
            None => findings.push(format!("{name} is in {FILE}, but is missing")),
            Some(found) if found != hash => {
                findings.push(format!("{name} does not match its checksum"))
            }
            Some(_) => {}
        }
    }
    let unlisted = actual.keys().filter(|name| !listed.contains_key(*name));
    findings.extend(unlisted.map(|name| format!("{name} is not in {FILE}")));
    findings
}
