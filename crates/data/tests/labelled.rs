//! Labelled text, as corpora and spreadsheets hold it.

mod common;

use common::{as_editors_save, in_a_file};
use lockgrad_data::labelled::{self, Example};

fn pairs(examples: &[Example]) -> Vec<(&str, &str)> {
    examples.iter().map(|example| (&*example.text, &*example.label)).collect()
}

#[test]
fn every_layout_gives_the_same_examples() {
    for text in [
        "text,label\n\"Warm, funny\",pos\nToo long; dull,neg\n",
        "\"Warm, funny\",pos\nToo long; dull,neg\n",
        "pos\tWarm, funny\nneg\tToo long; dull\n",
        "\"pos\"\t\"Warm, funny\"\n\"neg\"\t\"Too long; dull\"\n",
        "sep=;\nFilms, 2024;;\n;;\nID;Sentiment;Review\n1;pos;Warm, funny\n2;neg;\"Too long; dull\"\n;;\n",
        ",sentence,label,note\n0,\"Warm, funny\",pos,\n1,Too long; dull,neg,seen\n",
        "0,1\n\"Warm, funny\",pos\nToo long; dull,neg\n",
        "Satz\tlabel\nWarm, funny\tpos\nSatz\tlabel\nToo long; dull\tneg\n",
    ] {
        for bytes in as_editors_save(text) {
            let examples = in_a_file(&bytes, labelled::read).unwrap();
            assert_eq!(pairs(&examples), [("Warm, funny", "pos"), ("Too long; dull", "neg")], "{text:?}");
        }
    }
}

#[test]
fn quotes_enclose_cells_only_in_files_that_use_them_so() {
    for separator in [",", ";", "\t"] {
        let text = "text|label\r\n\"A \"\"gem\"\"\r\n\r\nGo\"|1\r\n|0\r\n".replace('|', separator);
        assert_eq!(pairs(&labelled::parse(&text).unwrap()), [("A \"gem\"\n\nGo", "1"), ("", "0")]);
    }
    for texts in [["\"Gem\" , they say", "so so"], ["\" never closed", "so so"], ["\"Gem\"", "a 12\" single"]]
    {
        let examples =
            labelled::parse(&format!("sentence\tlabel\n{}\t1\n{}\t0\n", texts[0], texts[1])).unwrap();
        assert_eq!(pairs(&examples), [(texts[0], "1"), (texts[1], "0")]);
    }
}

#[test]
fn columns_are_chosen_by_name_or_number() {
    let want = [("They left.", "1"), ("Left they.", "0")];
    let cola = "gj04\t1\t\tThey left.\ngj04\t0\t*\tLeft they.\n";
    assert_eq!(pairs(&labelled::parse_columns(cola, 3, 1).unwrap()), want);
    let named = format!("Quelle\tGüte\tZeichen\tSatz\n{cola}");
    let examples = in_a_file(named.as_bytes(), |path| labelled::read_columns(path, "satz", "GÜTE")).unwrap();
    assert_eq!(pairs(&examples), want);
    assert_eq!(pairs(&labelled::parse_columns(&named, "Satz", 1).unwrap()), want);
    for (chosen, cause) in [
        (labelled::parse_columns(&named, 3, 1), "may be a header"),
        (labelled::parse_columns(&named, "Satz", "x"), "no column is named \"x\""),
        (labelled::parse_columns(cola, 4, 1), "they are 0 to 3"),
        (labelled::parse_columns(cola, 1, 1), "cannot be both"),
    ] {
        assert!(chosen.as_ref().unwrap_err().to_string().contains(cause), "{chosen:?}");
    }
}

#[test]
fn broken_or_ambiguous_tables_name_their_line() {
    for (text, line, cause) in [
        ("", 1, "expected a text and a label"),
        ("text,label\n", 1, "there are no texts"),
        ("just prose\nand more\n", 1, "expected a text and a label"),
        ("text,label\n\"a\nb\",1\n\nc, d,0\n", 5, "expected 2 cells, as in line 1, but found 3; quote"),
        ("text\tlabel\na\t1\nb\n", 3, "but found 1"),
        ("text,label\na,1\nb,\n", 3, "the label is missing"),
        ("label,text\n1,a\n0,\"never closed\n1,b\n", 3, "does not enclose"),
        ("label,text\n1,\"Gem\" they say\n", 2, "does not enclose"),
        ("\"a b\t1\nc d\"\t0\n", 1, "several lines"),
        ("a b,c;1\nd e,f;0\n", 1, "may be ',' or ';'; set `delimiter`"),
        ("cat,chat\ndog,chien\n", 1, "`read_columns`"),
        ("1,a b c,pos\n2,d e f,neg\n", 1, "`read_columns`"),
        ("v1,v2\nham,see you soon\nspam,win a prize\n", 1, "may be a header"),
        (
            "Customer note,Team name\nsend a refund now,billing\nmy card failed,billing\n",
            1,
            "`Header::Line(1)`",
        ),
        ("How was the trip for you today?,stars\nvery calm,5\ntoo loud,1\n", 1, "`Header::Line(1)`"),
        ("key,sentence\n7,very calm sea\n8,too loud here\n", 1, "there is no label column"),
        ("7,very calm sea\n8,too loud here\n9,all is well\n", 1, "there is no label column"),
        ("id,label\n7,yes\n8,no\n9,yes\n10,no\n", 1, "there is no text column"),
        ("text,label,\nyes, sure,1,\n", 2, "expected 2 cells"),
    ] {
        let error = labelled::parse(text).unwrap_err();
        assert!(error.line() == Some(line) && error.to_string().contains(cause), "{text:?}: {error}");
    }
}

#[test]
fn header_with_one_usual_name_or_pandas_indices_is_skipped() {
    let expected = [("very calm sea", "5"), ("too loud here", "1"), ("all is well", "5")];
    let rows = "very calm sea,5\ntoo loud here,1\nall is well,5\n";
    for header in ["How was the trip for you today?,label", "review,stars out of five", "1,0"] {
        assert_eq!(pairs(&labelled::parse(&format!("{header}\n{rows}")).unwrap()), expected, "{header}");
    }
    let indexed = ",0,1\n0,very calm sea,5\n1,too loud here,1\n2,all is well,5\n";
    assert_eq!(pairs(&labelled::parse_columns(indexed, 1, 2).unwrap()), expected);
}

#[test]
fn unnamed_columns_may_be_empty_in_the_first_row() {
    let expected = [("calm", "yes"), ("loud", "yes")];
    assert_eq!(pairs(&labelled::parse_columns("calm\tyes\t\nloud\tyes\tnote\n", 0, 1).unwrap()), expected);
    assert_eq!(
        pairs(&labelled::parse_columns("y,x,,\nyes,calm,,\nyes,loud,note,\n", "x", "y").unwrap()),
        expected
    );
}
