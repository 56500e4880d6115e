//! Metrics, against seqeval and their definitions.

use approx::assert_relative_eq;
use lockgrad::ndarray::arr1;
use lockgrad::nn::metrics::{Confusion, Tally};
use lockgrad::prelude::*;

#[test]
fn span_scores_match_seqeval() {
    for line in include_str!("pytorch/spans.jsonl").lines() {
        let (truth, guess, want): (Vec<Vec<&str>>, Vec<Vec<&str>>, [f64; 3]) =
            serde_json::from_str(line).unwrap();
        let mut tally = Tally::default();
        truth.iter().zip(&guess).for_each(|(truth, guess)| tally.add_spans(truth, guess).unwrap());
        assert_relative_eq!(
            arr1(&[tally.precision(), tally.recall(), tally.f1()]),
            arr1(&want),
            epsilon = 1e-12
        );
    }
    assert_eq!(
        metrics::spans(&["U-A", "B-A", "L-A", "I-A", "X"]),
        [(0..1, "A"), (1..3, "A"), (3..4, "A"), (4..5, "X")]
    );
    let before = [None, Some("O"), Some("B-A"), Some("I-A"), Some("B-B")];
    assert_eq!(before.map(|tag| metrics::bio_allows(tag, Some("I-A"))), [false, false, true, true, false]);
    assert!(
        before.iter().all(|&tag| metrics::bio_allows(tag, Some("B-A")) && metrics::bio_allows(tag, None))
    );
}

#[test]
fn class_scores_follow_their_definitions() {
    let pairs = [("a", "a"), ("a", "a"), ("a", "b"), ("b", "b"), ("b", "c")];
    let confusion = Confusion::from_iter(pairs);
    assert_eq!((metrics::accuracy(pairs), confusion.accuracy()), (0.6, 0.6));
    assert_eq!(confusion.tally(&"a"), Tally { wanted: 3, guessed: 2, right: 2 });
    assert_relative_eq!(confusion.macro_f1(), (0.8 + 0.5 + 0.0) / 3.0);
    assert_eq!(confusion.to_string().lines().nth(1), Some("a              2  1  0"));
    assert_relative_eq!(metrics::perplexity(3.0 * 7f64.ln(), 3), 7.0, epsilon = 1e-12);
    assert_eq!((metrics::argmax(&[1.0, 3.0, 3.0]), metrics::argmax(&[1.0, f32::NAN, 3.0, f32::NAN])), (1, 1));
}

#[test]
fn scores_of_nothing_are_zero_and_tags_of_different_lengths_are_refused() {
    let (mut tally, confusion) = (Tally::default(), Confusion::<u8>::from_iter([]));
    tally.add_spans(&[""; 0], &[""; 0]).unwrap();
    let error = tally.add_spans(&["B-A", "O"], &["B-A"]).unwrap_err();
    assert!(error.to_string().contains("2 tags") && error.location().file() == file!(), "{error}");
    assert_eq!(tally, Tally::default());
    let shares = [tally.precision(), tally.f1(), confusion.macro_f1(), metrics::accuracy::<u8>([])];
    assert_eq!(shares.map(f64::to_bits), [0; 4]);
    assert!(metrics::perplexity(0.0, 0).is_nan());
}

#[test]
fn spans_support_bmes_io_and_underscore_tags() {
    for tags in [
        ["B-ORG", "M-ORG", "E-ORG", "O", "S-WORK_OF_ART"],
        ["ORG", "ORG", "ORG", "O", "WORK_OF_ART"],
        ["B_ORG", "I_ORG", "I_ORG", "_", "B_WORK_OF_ART"],
    ] {
        assert_eq!(metrics::spans(&tags), [(0..3, "ORG"), (4..5, "WORK_OF_ART")], "{tags:?}");
    }
    assert_eq!(metrics::spans(&["B", "M", "E", "S"]), [(0..3, ""), (3..4, "")]);
    assert!(metrics::bio_allows(None, Some("ORG")) && metrics::bio_allows(Some("B_ORG"), Some("I_ORG")));
    assert!(!metrics::bio_allows(Some("O"), Some("I_ORG")));
}
