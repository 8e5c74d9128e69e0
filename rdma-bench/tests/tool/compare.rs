use std::fs;

use serde_json::{Value, json};

use crate::harness::{Ended, run};

/// A real result of `test`, with a row for each of these sizes and headline figures.
fn result(test: &str, rows: &[(u32, f64)]) -> Value {
    let mut document = run(&format!("{test} --loopback -n 5 --json")).succeeded().json();
    let (group, figure) = if test.ends_with("bw") {
        ("bandwidth", "average_mib_per_s")
    } else {
        ("latency", "median_us")
    };
    let rows = rows.iter().map(|&(size, value)| {
        let mut row = document["results"][0].clone();
        (row["size_bytes"], row[group][figure]) = (size.into(), value.into());
        row
    });
    document["results"] = rows.collect();
    document
}

fn compare(before: &Value, after: impl AsRef<[u8]>, flags: &str) -> Ended {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("before.json"), before.to_string()).unwrap();
    fs::write(folder.path().join("after.json"), after).unwrap();
    run(&format!("compare {0}/before.json {0}/after.json {flags}", folder.path().display()))
}

#[test]
fn only_a_change_for_the_worse_fails() {
    for (test, slower, faster) in [("write-bw", 90.0, 150.0), ("send-lat", 110.0, 50.0)] {
        let before = result(test, &[(64, 100.0), (4096, 100.0)]);
        let after = result(test, &[(4096, slower), (64, faster)]).to_string();
        let shown = compare(&before, &after, "--plot both.svg").succeeded();
        assert!(shown.stdout.contains("10.0%") && shown.stdout.contains("50.0%"), "{shown:?}");
        assert!(shown.file("both.svg").contains("after.json"));
        compare(&before, &after, "--fail-over 10%").succeeded();
        compare(&before, &after, "--fail-over 9").failed(3, "worse: 4 KiB\n");
        compare(&before, result(test, &[(64, 100.0)]).to_string(), "--fail-over 9")
            .failed(3, "4 KiB");
    }
}

#[test]
fn a_changed_set_up_is_shown_as_harmless_text() {
    let before = result("write-bw", &[(64, 100.0)]);
    let mut after = before.clone();
    after["setup"]["device"] = "mlx5\u{1b}[2J".into();
    assert!(
        compare(&before, after.to_string(), "")
            .succeeded()
            .stdout
            .contains("device changed from soft to mlx5?[2J")
    );
}

#[test]
fn files_from_windows_are_read() {
    let before = result("write-bw", &[(64, 100.0)]);
    let text = format!("\u{feff}{before:#}").replace('\n', "\r\n");
    for bytes in
        [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
    {
        assert!(compare(&before, bytes, "--fail-over 0").succeeded().stdout.contains("+0.0%"));
    }
}

#[test]
fn files_that_would_mislead_are_refused() {
    let before = result("write-bw", &[(64, 100.0), (128, 100.0)]);
    for (pointer, value, saying) in [
        ("/version", json!(3), "version 3"),
        ("/plan/test", json!("read-bw"), "different tests"),
        ("/results", json!([]), "no results"),
        ("/results/1/size_bytes", json!(64), "two results for 64 bytes"),
        ("/results/0/bandwidth", json!(null), "is missing"),
        ("/results/0/bandwidth/average_mib_per_s", json!(0), "not above zero"),
        ("/results/0/bandwidth/average_mib_per_s", json!("1,5"), "line 1"),
        ("", json!({"test_info": {}}), "--out_json"),
    ] {
        let mut after = before.clone();
        *after.pointer_mut(pointer).unwrap() = value;
        compare(&before, after.to_string(), "").failed(1, saying);
    }
    compare(&before, &before.to_string()[..200], "").failed(1, "not JSON");
}
