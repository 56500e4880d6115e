//! The options that the table readers share.

mod common;

use common::{assert_error, in_a_file};
use lockgrad_data::table::{Header, Options};
use lockgrad_data::{csv, labelled};
use ndarray::array;

fn parse_texts(text: &str, options: Options) -> Vec<String> {
    labelled::parse_columns_with(text, 0, 1, options)
        .unwrap()
        .into_iter()
        .map(|example| example.text)
        .collect()
}

#[test]
fn header_option_overrides_inference() {
    let with_header = |header| Options { header, ..Options::default() };
    let table = csv::parse_with("0,1\n2,3\n", with_header(Header::Absent)).unwrap();
    assert_eq!((table.header, table.rows), (None, array![[0.0, 1.0], [2.0, 3.0]]));
    let table = csv::parse_with("\"run;7\n\n5,6\n2,3\n", with_header(Header::Line(3))).unwrap();
    assert_eq!((table.header.unwrap(), table.rows), (vec!["5".into(), "6".into()], array![[2.0, 3.0]]));
    assert_error(csv::parse_with("a,b\n1,2\n", with_header(Header::Absent)), "line 1: cell 1, \"a\", is not");
    assert_error(csv::parse_with("a\n\nb\nx\n", with_header(Header::Line(3))), "line 4: cell 1");
    assert_error(csv::parse_with("1\n", with_header(Header::Line(0))), "counts from 1, got 0");

    let text = "text,label\nfine,yes\n";
    assert_eq!(parse_texts(text, with_header(Header::Absent)), ["text", "fine"]);
    assert_eq!(parse_texts("Q,A\nfine,yes\n", with_header(Header::Line(1))), ["fine"]);
    assert_error(
        labelled::parse_columns_with(text, "text", 1, with_header(Header::Absent)),
        "needs a header",
    );
}

#[test]
fn delimiter_option_overrides_inference() {
    let with_delimiter = |delimiter| Options { delimiter: Some(delimiter), ..Options::default() };
    assert_eq!(csv::parse_with("a\n1,5\n", with_delimiter(';')).unwrap().rows, array![[1.5]]);
    assert_eq!(csv::parse_with("3|4\n", with_delimiter('|')).unwrap().rows, array![[3.0, 4.0]]);
    assert_eq!(parse_texts("a,b;1\nc,d;1\n", with_delimiter(';')), ["a,b", "c,d"]);
    assert_eq!(parse_texts("sep=;\na,b;1\nc,d;1\n", Options::default()), ["a,b", "c,d"]);
    for delimiter in ['§', '"', '\n'] {
        assert_error(csv::parse_with("1\n", with_delimiter(delimiter)), "`delimiter` must be ASCII");
    }
}

#[test]
fn quoting_option_overrides_inference() {
    let (text, with_quoting) = ("\"a\t1\nb\"\t0\n", |quoting| Options { quoting, ..Options::default() });
    assert_error(labelled::parse_columns(text, 0, 1), "set `quoting`");
    assert_eq!(parse_texts(text, with_quoting(Some(true))), ["a\t1\nb"]);
    assert_eq!(parse_texts(text, with_quoting(Some(false))), ["\"a", "b\""]);
}

#[test]
fn encoding_option_selects_the_decoder() {
    let with_encoding = |label| Options { encoding: Some(label), ..Options::default() };
    in_a_file(b"text,label\n5 \x80 cr\xe8me,1\n", |path| {
        assert_error(
            labelled::read(&path),
            "line 2: the text is not UTF-8; save it as UTF-8, or set `encoding`",
        );
        assert_eq!(labelled::read_with(&path, with_encoding("windows-1252")).unwrap()[0].text, "5 € crème");
        assert_error(labelled::read_with(&path, with_encoding("euc-kr")), "the text is not EUC-KR");
        assert_error(labelled::read_with(&path, with_encoding("ansi")), "got \"ansi\"");
    });
    for bytes in [&b"\xb0C\n7\n"[..], "\u{feff}°C\n7\n".as_bytes()] {
        let table = in_a_file(bytes, |path| csv::read_with(path, with_encoding("latin1"))).unwrap();
        assert_eq!(table.header.unwrap(), ["°C"]);
    }
}
