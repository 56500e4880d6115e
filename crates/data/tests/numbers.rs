//! IDX files, and tables of numbers.

mod common;

use common::{assert_error, gzip, in_a_file};
use lockgrad_data::{Result, csv, idx};
use ndarray::{ArrayD, array};

fn read_idx<T: num_traits::NumCast>(bytes: &[u8]) -> Result<ArrayD<T>> {
    in_a_file(bytes, idx::read)
}

const BYTES: &[u8] = &[0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 3, 1, 2, 3, 4, 5, 255];

#[test]
fn idx_is_read_plain_or_gzipped_in_every_type() {
    let want = array![[1u8, 2, 3], [4, 5, 255]].into_dyn();
    for bytes in [BYTES.to_vec(), gzip(BYTES), [gzip(&BYTES[..7]), gzip(&BYTES[7..])].concat()] {
        assert_eq!(read_idx::<u8>(&bytes).unwrap(), want);
    }
    let elements: [(u8, &[u8], f64); 5] = [
        (0x09, &[0xfe], -2.0),
        (0x0b, &[0xfe, 0x01], -511.0),
        (0x0c, &[0, 1, 0, 2], 65538.0),
        (0x0d, &[0x3f, 0xc0, 0, 0], 1.5),
        (0x0e, &[0xc0, 0x04, 0, 0, 0, 0, 0, 0], -2.5),
    ];
    for (kind, element, want) in elements {
        assert_eq!(read_idx::<f64>(&[&[0, 0, kind, 1, 0, 0, 0, 1], element].concat()).unwrap()[0], want);
    }
}

#[test]
fn broken_idx_names_its_cause() {
    let mut damaged = gzip(BYTES);
    *damaged.iter_mut().nth_back(5).unwrap() ^= 1;
    let broken: [(&[u8], &str); 8] = [
        (b"", "cut short"),
        (b"<html>", "not an IDX file"),
        (&BYTES[..17], "needs 6 bytes, and there are 5"),
        (&[BYTES, &[0]].concat(), "goes on"),
        (&gzip(BYTES)[..20], "cut short"),
        (&damaged, "cannot be unpacked"),
        (
            &[0, 0, 8, 2, 255, 255, 255, 255, 255, 255, 255, 255],
            "the shape [4294967295, 4294967295] is past the limit of 16 GiB",
        ),
        (&[0, 0, 0x0d, 0, 0x3f, 0xc0, 0, 0], "element 0 is 1.5, which u8 cannot hold"),
    ];
    for (bytes, cause) in broken {
        let error = read_idx::<u8>(bytes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let overflowing = [&[0, 0, 0x0e, 0], &1e300f64.to_be_bytes()[..]].concat();
    assert_error(read_idx::<f32>(&overflowing), "element 0 is 1e300, which f32 cannot hold");
}

#[test]
fn csv_is_the_same_however_it_was_saved() {
    for text in [
        "1.5,-2,3\n4,0.25,6e2\n",
        "Results, by site, by year, final\n1.5,-2,3\n4,0.25,600\n",
        "\u{feff}1.5,-2,3\r\n\r\n4,0.25,600",
        "sep=;\nReport 2024;;\n;;\na;b;c\n1,5;-2;3\n4;0,25;600\n;;\n",
        "e1\te2\t\"the\nlabel\"\n1.5\t-2\t3\t\n4\t0.25\t600\t\n",
        "\"1.5\", -2 ,3,\r4,.25,+600,\r",
    ] {
        assert_eq!(csv::parse(text).unwrap().rows, array![[1.5, -2.0, 3.0], [4.0, 0.25, 600.0]], "{text:?}");
    }
}

#[test]
fn broken_or_ambiguous_csv_names_its_line() {
    for (text, line, cause) in [
        ("1,2\n\n\n3\n", 4, "expected 2 cells"),
        ("a,b,label\n1,2,\n", 2, "cell 3 is empty"),
        ("a,b\nNaN,NA\n1,2\n", 2, "is not a number"),
        ("a,b\n1x,2x\n1,2\n", 2, "a second header"),
        ("height\n1,5\n2,25\n", 1, "decimal commas"),
        ("1,x\n3,4\n", 1, "cell 2, \"x\", is not a number"),
        ("$1,$2\n3,4\n", 1, "is not a number"),
        ("1,2,3\n4,,6\n", 2, "cell 2"),
        ("a,b\n1,2\n,\n\n3,4\n", 3, "every cell of this row is empty"),
        ("1,2\n3,nan\n", 2, "is not a number"),
        ("a;b\n1,234;5\n", 2, "may group thousands"),
        ("1,5;2.5\n", 1, "may group thousands"),
        ("1,2\n\"3\"4,5\n", 2, "does not enclose"),
        ("a,b\n", 1, "no numbers"),
        ("0,1\n0.1,0.9\n", 1, "`Header::Line(1)` or `Header::Absent`"),
        ("\n0\n7\n", 2, "`Header::Line(2)` or `Header::Absent`"),
        ("1990;2000\n0,5;2\n", 1, "may be a header"),
        ("2001,x\n2002,4\n", 1, "cell 2, \"x\", is not a number"),
        ("3 cm\n4\n", 1, "cell 1, \"3 cm\", is not a number"),
        ("size\nsmall\nlarge\n4\n", 2, "cell 1, \"small\", is not a number"),
        ("a,b\nlow,\n1,2\n", 2, "cell 1, \"low\", is not a number"),
        ("size\n4\n\"\"\n", 3, "cell 1 is empty"),
        ("size\n\"\"\n4\n", 2, "cell 1 is empty"),
        ("\"\"\n4\n", 1, "cell 1 is empty"),
        ("1;2\n3;\n", 2, "cell 2 is empty"),
        ("1,2,\n3,4,5\n", 1, "cell 3 is empty"),
        ("a;b\n1;x\n2;y\n", 2, "cell 2, \"x\""),
        ("amount\n1 234\n5 678\n", 1, "thousands separators"),
        ("amount\n1,234.5\n5,678.5\n", 1, "thousands separators"),
    ] {
        let error = csv::parse(text).unwrap_err();
        assert!(error.line() == Some(line) && error.to_string().contains(cause), "{text:?}: {error}");
    }
}

#[test]
fn csv_infers_pandas_and_numpy_headers() {
    for (header, delimiter, expected) in [
        ("0,1,class\n", ",", Some(["0", "1", "class"])),
        (",0,1\n", ",", Some(["", "0", "1"])),
        ("id;1990;2000\n", ";", Some(["id", "1990", "2000"])),
        ("2021\t2022\t2023\n", "\t", Some(["2021", "2022", "2023"])),
        ("# x,y,z\n", ",", Some(["x", "y", "z"])),
        ("# seed 7\n# x y z\n", " ", Some(["x", "y", "z"])),
        ("# one, two, three\nx,y,z\n", ",", Some(["x", "y", "z"])),
        ("#,y,z\n", ",", Some(["#", "y", "z"])),
        ("\"x\", \"y\", \"z\"\n", ", ", Some(["x", "y", "z"])),
        ("", "   ", None),
    ] {
        let text = format!("{header}{}", "7|2.5e-01|-3\n8|1.5|4\n# end\n".replace('|', delimiter));
        let table = csv::parse(&text).unwrap();
        assert_eq!(table.header, expected.map(|names| names.map(String::from).into()), "{text:?}");
        assert_eq!(table.rows, array![[7.0, 0.25, -3.0], [8.0, 1.5, 4.0]], "{text:?}");
    }
}

#[test]
fn csv_keeps_data_that_resembles_a_header() {
    assert_eq!(csv::parse("2001,2002\n1999,2005\n").unwrap().rows, array![[2001., 2002.], [1999., 2005.]]);
    assert_eq!(csv::parse("0,1,3\n2,2,2\n").unwrap().rows, array![[0., 1., 3.], [2., 2., 2.]]);
    assert_eq!(csv::parse("body mass\n3\n4\n").unwrap().header.unwrap(), ["body mass"]);
}
