use jiff::ZonedDateTime;
use jiff::civil::date;
use jiff::tz::{TimeZone, offset};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::array::{Array, JobRef};
use super::dependency::Dependency;
use super::values::{Warning, mebibytes};
use super::{export, hosts, pattern, script, time};

/// 2027-01-01T10:00:00, two hours east.
const NOW: f64 = 1_798_790_400.0;

fn now() -> ZonedDateTime {
    date(2027, 1, 1).at(10, 0, 0, 0).to_zoned_datetime(TimeZone::fixed(offset(2))).unwrap()
}

#[test]
fn moments_are_local_and_a_time_of_day_may_be_tomorrows() {
    for (text, is_ahead, hours) in [
        ("now", true, 0.0),
        ("now+1800", true, 0.5),
        ("NOW-2days", false, -48.0),
        ("09:00", false, -1.0),
        ("09:00", true, 23.0),
        ("4:30PM", true, 6.5),
        ("midnight", true, 14.0),
        ("today", false, -10.0),
        ("2027-01-02", true, 14.0),
        ("2026-12-31T22:00", false, -12.0),
        ("01/01/27-11:00:00", false, 1.0),
    ] {
        assert_eq!(time::moment(text, &now(), is_ahead), Some(NOW + hours * 3600.0), "{text}");
    }
    for text in ["", "soon", "now+", "now+1year", "25:00", "2027-02-30"] {
        assert_eq!(time::moment(text, &now(), true), None, "{text}");
    }
}

#[test]
fn memory_is_rounded_up_to_mebibytes() {
    let amounts = ["5", "1025K", "4g", "4GB", "1T", "1.5G", "G", "4GiB"].map(mebibytes);
    assert_eq!(
        amounts,
        [Some(5), Some(2), Some(4096), Some(4096), Some(1 << 20), None, None, None]
    );
}

#[test]
fn a_dependency_joins_its_terms_in_one_way() {
    let terms = |text| Dependency::parse(text).map(|it| it.terms.len());
    assert_eq!(
        ["afterok:1:2_3,4,singleton", "after:1+5?afterany:2", "7", ""].map(terms),
        [4, 2, 1, 0].map(Some)
    );
    assert_eq!(
        ["afterok:1,2?3", "afterok:", "afterok:1+5", "afterok:1.batch"].map(terms),
        [None; 4]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn hosts_come_back_from_their_list(names in prop::collection::vec("(a|b-1x)(0?[0-9]{1,2})?", 1..8)) {
        prop_assert_eq!(hosts::expand(&hosts::compress(&names)), Some(names));
    }

    #[test]
    fn no_text_makes_a_parser_panic(
        text in r##"(now|after|afterok|4294967295|99999999999999999999|é|[-+:,.%_@?\[\]\\'"# Ajt019]){0,8}"##
    ) {
        let facts = pattern::Facts {
            job: 1, element: None, name: "", user: "", node: "", node_number: 0, task: 0, step: None,
        };
        let _ = (time::minutes(&text), time::moment(&text, &now(), true), mebibytes(&text));
        let _ = (Array::parse(&text), JobRef::parse(&text), Dependency::parse(&text), Warning::parse(&text));
        let _ = (hosts::expand(&text), hosts::compress(&[&text, &text]), pattern::fill(&text, facts));
        let _ = (script::words(text.as_bytes()), script::interpreter(text.as_bytes()), export::parse(Some(&text)));
    }
}
