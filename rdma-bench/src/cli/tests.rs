use super::*;
use crate::options::{Destination, Style};
use crate::plan::{Length, Sizes};

fn options(line: &str) -> Result<Options> {
    let arguments: Vec<OsString> = line.split(' ').map(Into::into).collect();
    match parse(&arguments)? {
        Job::Test(options) => Ok(*options),
        job => panic!("{job:?} is no test"),
    }
}

#[test]
fn the_definition_is_consistent() {
    command().debug_assert();
}

#[test]
fn defaults_are_perftests() {
    for (line, size, iterations, tx_depth, rx_depth, moderation) in [
        ("ib_write_bw", 65536, 5000, 128, 1, 1),
        ("ib_write_bw -s 8192", 8192, 5000, 128, 1, 100),
        ("ib_write_bw -s 64 -n 20", 64, 20, 20, 1, 20),
        ("ib_write_bw -l 8", 65536, 5000, 128, 1, 8),
        ("ib_read_bw -e", 65536, 1000, 128, 1, 100),
        ("ib_send_bw", 65536, 1000, 128, 512, 1),
        ("ib_send_bw -c UD -n 20000", 65536, 20000, 128, 16000, 100),
        ("ib_atomic_bw", 8, 1000, 128, 1, 100),
        ("ib_send_lat -n 100", 2, 100, 1, 100, 1),
    ] {
        let Options { plan, tuning, .. } = options(line).unwrap();
        assert_eq!(
            (plan.sizes, plan.length),
            (Sizes::Bytes(size), Length::Iterations(iterations)),
            "{line}"
        );
        assert_eq!(
            (tuning.tx_depth, tuning.rx_depth, tuning.cq_moderation),
            (tx_depth, rx_depth, moderation),
            "{line}"
        );
    }
    assert_eq!(
        options("ib_read_bw -D 10").unwrap().plan.length,
        Length::Timed { seconds: 10, margin: 2 }
    );
}

#[test]
fn command_lines_parse_as_getopt_parses_them() {
    let found =
        options("/usr/bin/ib_write_bw -Fs64 node7 --report_gbit --qp 2 --qp-t=9 --cpu -D2 -s 128")
            .unwrap();
    assert_eq!(found.meeting.peer, Peer::Host("node7".into()));
    assert_eq!(
        (found.plan.sizes, found.plan.queue_pairs, found.tuning.ack_timeout),
        (Sizes::Bytes(128), 2, 9)
    );
    assert!(found.output.gigabits && found.output.cpu_usage && found.output.as_perftest);
    assert!(options("ib_write_bw --report").is_err(), "an ambiguous prefix");
}

#[test]
fn json_takes_a_file_but_never_the_host() {
    let to_file = Some(Destination::File("a.json".into()));
    for (line, json, style) in [
        ("rdma-bench read-bw --json node7", Some(Destination::Stdout), Style::Nothing),
        ("rdma-bench read-bw --json a.json node7", to_file.clone(), Style::Table),
        ("rdma-bench read-bw --json=a.json node7", to_file, Style::Table),
    ] {
        let found = options(line).unwrap();
        assert_eq!((found.output.json, found.output.style), (json, style), "{line}");
        assert_eq!(found.meeting.peer, Peer::Host("node7".into()), "{line}");
    }
}

#[test]
fn refusals_name_the_flag() {
    for (line, named) in [
        ("ib_write_bw --use_hl=0", "--use_hl is not supported"),
        ("ib_write_bw --use_neuron 1 node7", "--use_neuron is not supported"),
        ("ib_write_bw --od", "--odp is not supported"),
        ("ib_send_bw -g", "--mcg is not supported"),
        ("ib_write_bw -c DC", "DC"),
        ("ib_write_bw --rate_limit_type=HW", "--rate_limit_type"),
        ("ib_write_bw -c UD", "cannot run on UD"),
        ("ib_read_bw -I 16", "-I is for"),
        ("ib_write_bw -T 96", "add -R"),
        ("ib_write_bw -D 4 -f 2", "lower -f"),
        ("ib_write_bw -a -D 4", "-a needs"),
        ("ib_write_bw -n 4", "-n must"),
        ("ib_write_bw -s 4G", "-s must"),
        ("ib_write_bw -t 0", "-t must"),
        ("ib_write_bw -Q 0", "-Q must"),
        ("ib_write_bw -l 8 -Q 3", "multiple of -Q"),
        ("ib_write_bw --rate_limit 0", "--rate_limit must"),
        ("ib_atomic_lat -s 16", "8 bytes"),
        ("ib_write_lat -b", "-b is for"),
        ("ib_write_bw --json --csv", "only one of"),
    ] {
        let message = options(line).expect_err(line).to_string();
        assert!(message.contains(named), "{line}: {message}");
    }
}
