//! Word vectors in each format, with the quirks of the published files.

mod common;

use common::{as_editors_save, assert_error, gzip, in_a_file};
use lockgrad_data::Vocabulary;
use lockgrad_data::vectors::{self, Vectors};
use ndarray::{Array2, array};

const GLOVE: &str = "7 0.5 -1\n. . . 2 3e-2\n7 9 9\n\u{feff} 4 5\n1\u{a0}2 6 7\n";

/// Its first number has the bytes of a space and a newline.
fn binary(after_vector: &[u8]) -> (Vec<u8>, Vectors) {
    let values = array![[f32::from_le_bytes(*b" \n ?"), -1.0], [2.0, 0.25]];
    let mut bytes = b"2 2\n".to_vec();
    let prefix = "é".repeat(49);
    let truncated_word = [prefix.as_bytes(), b"\xc3 "].concat();
    for (word, vector) in [&b"</s> "[..], &truncated_word].into_iter().zip(values.rows()) {
        bytes.extend(word);
        bytes.extend(vector.iter().flat_map(|value| value.to_le_bytes()));
        bytes.extend(after_vector);
    }
    (bytes, Vectors { words: Vocabulary::from_iter(["</s>", &(prefix + "\u{fffd}")]), values })
}

#[test]
fn text_is_read_with_or_without_a_header_however_it_was_saved() {
    let words = Vocabulary::from_iter(["7", ". . .", "\u{feff}", "1\u{a0}2"]);
    let want = Vectors { words, values: array![[0.5, -1.0], [2.0, 0.03], [4.0, 5.0], [6.0, 7.0]] };
    for bytes in [as_editors_save(GLOVE), as_editors_save(&format!("5 2\n{GLOVE}"))].concat() {
        assert_eq!(in_a_file(&bytes, vectors::read).unwrap(), want);
        assert_eq!(in_a_file(&gzip(&bytes), vectors::read).unwrap(), want);
    }
    let cut = [&"é".repeat(50).as_bytes()[..99], b" 1 2\n"].concat();
    assert_eq!(in_a_file(&cut, vectors::read).unwrap().words.get(&("é".repeat(49) + "\u{fffd}")), Some(0));
}

#[test]
fn binary_is_read_with_or_without_newlines() {
    for (bytes, want) in [binary(b""), binary(b"\n"), binary(b"\n\n")] {
        assert_eq!(in_a_file(&bytes, vectors::read).unwrap(), want);
        assert_eq!(in_a_file(&gzip(&bytes), vectors::read).unwrap(), want);
        let last = in_a_file(&bytes, |path| vectors::read_only(path, |word| word != "</s>")).unwrap();
        assert_eq!(last.values, array![[2.0, 0.25]]);
    }
}

#[test]
fn the_chosen_vectors_go_into_their_rows() {
    let vectors = in_a_file(GLOVE.as_bytes(), |path| vectors::read_only(path, str::is_ascii)).unwrap();
    assert_eq!(vectors.words, Vocabulary::from_iter(["7", ". . ."]));
    let (words, mut table) = (Vocabulary::from_iter([". . .", "new", "7"]), Array2::ones((3, 2)));
    assert_eq!(vectors.copy_into(&words, &mut table).unwrap(), 2);
    assert_eq!(table, array![[2.0, 0.03], [1.0, 1.0], [0.5, -1.0]]);
    assert_error(
        vectors.copy_into(&words, &mut Array2::ones((2, 2))),
        "a table of [2, 2] cannot take 3 words",
    );
    let error = vectors.copy_into(&words, &mut Array2::ones((3, 5))).unwrap_err();
    assert_eq!(error.to_string(), "a table of [3, 5] cannot take 3 words with vectors of 2 numbers");
    let none = in_a_file(GLOVE.as_bytes(), |path| vectors::read_only(path, |_| false)).unwrap();
    assert_eq!(none.values.dim(), (0, 2));
}

#[test]
fn broken_vectors_name_their_cause() {
    let (binary, _) = binary(b"\n");
    let broken: [(&[u8], &str); 18] = [
        (b"1 1\nn\xe9 \0\0\0\0", "the text is not UTF-8"),
        (&[&b"a 1 2\r".repeat(20)[..], b"n\xe9 1 2\r"].concat(), "the text is not UTF-8"),
        (b"\xff\xfea\0\0\xd8 \x001\0", "the text is not UTF-16LE"),
        (b"\n", "line 1: there are no vectors"),
        (b"a 0,5 1,5\n", "line 1: expected a word and then numbers"),
        (b"a 1 2\n\nb 1\n", "line 3: expected 2 numbers after the word, but found 1"),
        (b"a 1 2\nb 1 2 3\n", "line 2: expected 2 numbers after the word, but found 3"),
        (b"a 1 x 3\n", "line 1: \"x\" is not a number"),
        (b"a 1 2\nb 1 nan\n", "line 2: the vector of \"b\" holds NaN"),
        (b"a 1 2\ncaf\xe9 1 2\n", "line 2: the text is not UTF-8"),
        (b"1 3\na 1 2\n", "line 2: expected 3 numbers"),
        (b"99999999999 2\na 1 2\n", "line 1: the header gives 99999999999 vectors, and there are 1"),
        (b"1 99999999999\na \0", "a vector of 99999999999 numbers is past the limit of 4 MiB"),
        (&binary[..binary.len() - 2], "the header gives 2 vectors, and there are 1"),
        (&[&binary[..], b"more"].concat(), "goes on after"),
        (&gzip(GLOVE.as_bytes())[..30], "cut short"),
        (&vec![b'a'; 5 << 20], "line 1: the line is past the limit of 4 MiB"),
        (b"PK\x03\x04", "unpack it first"),
    ];
    for (bytes, cause) in broken {
        let error = in_a_file(bytes, vectors::read).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
