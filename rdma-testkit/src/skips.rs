//! The checked-in lists of the tests that each device skips.

use std::collections::BTreeSet;
use std::env;

/// The devices that have a list. Others, such as real adapters, may skip what they must.
const DEVICES: [&str; 8] = ["soft", "rxe", "siw", "mlx5-ib", "mlx5-roce", "efa", "bnxt", "irdma"];

/// The list that a device of this name, such as `rxe0`, is held to. A model's device has the name
/// of a real adapter's, so it is known by the variable that `rdma-run` sets.
pub(crate) fn list_for(device: &str) -> Option<&'static str> {
    let (software, models) = DEVICES.split_at(3);
    let model = env::var("RDMA_RUN_MODEL").ok();
    let list = software.iter().find(|list| device.starts_with(**list));
    list.or_else(|| models.iter().find(|list| Some(**list) == model.as_deref())).copied()
}

/// Fails unless the `[list]` section of `text` names exactly the skipped tests.
pub(crate) fn compare(text: &str, list: &str, skipped: &BTreeSet<String>) -> Result<(), String> {
    let listed = section(text, list)?;
    let unlisted = skipped.difference(&listed).map(|name| format!("\n+ {name}"));
    let stale = listed.difference(skipped).map(|name| format!("\n- {name}"));
    let changes: String = unlisted.chain(stale).collect();
    if changes.is_empty() {
        return Ok(());
    }
    Err(format!("the skips differ from the [{list}] list; if that is right, edit it so:{changes}"))
}

fn section(text: &str, list: &str) -> Result<BTreeSet<String>, String> {
    let mut names = BTreeSet::new();
    let mut current = None;
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim());
    for line in lines.filter(|line| !line.is_empty()) {
        match line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(heading) if heading.split(' ').all(|device| DEVICES.contains(&device)) => {
                current = Some(heading.split(' ').any(|device| device == list));
            }
            None if current == Some(true) => drop(names.insert(line.to_owned())),
            None if current.is_some() => {}
            _ => return Err(format!("the skip lists have {line:?} for one of {DEVICES:?} in []")),
        }
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTS: &str = "# why\n[rxe]\na # because\n\n[siw efa]\na\nb\n";

    fn compare_with(text: &str, list: &str, skipped: &[&str]) -> Result<(), String> {
        compare(text, list, &skipped.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn each_device_has_its_own_section() {
        assert_eq!(compare_with(LISTS, "soft", &[]), Ok(()));
        assert_eq!(compare_with(LISTS, "rxe", &["a"]), Ok(()));
        assert_eq!(compare_with(LISTS, "siw", &["b", "a"]), Ok(()));
        assert_eq!(compare_with(LISTS, "efa", &["b", "a"]), Ok(()));
    }

    #[test]
    fn a_difference_either_way_fails() {
        assert!(compare_with(LISTS, "rxe", &["a", "b"]).unwrap_err().ends_with(":\n+ b"));
        assert!(compare_with(LISTS, "siw", &["a"]).unwrap_err().ends_with(":\n- b"));
    }

    #[test]
    fn a_malformed_list_fails() {
        assert!(compare_with("[rxf]\n", "rxe", &[]).is_err());
        assert!(compare_with("a\n[rxe]\n", "rxe", &[]).is_err());
    }
}
