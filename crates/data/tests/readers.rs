//! The readers, on clean files, on files as editors save them, and on broken ones.

mod common;

use common::{as_editors_save, gzip, in_a_file};
use lockgrad_data::trees::{self, Tree, Under};
use lockgrad_data::{conll, conllu};

const CONLLU: &str = "# global.columns = ID FORM LEMMA UPOS XPOS FEATS HEAD DEPREL DEPS MISC
1-2\tDon't\t_\t_\t_\t_\t_\t_\t_\t_
1\tDo\tdo\tAUX\tVB\t_\t3\taux\t_\t_
2\tn't\tnot\tPART\tRB\t_\t3\tadvmod\t_\t_
2.1\tyou\tyou\tPRON\tPRP\t_\t_\t_\t3:nsubj\t_
3\t#go\tgo\tVERB\tVB\tMood=Imp\t0\troot\t_\t_

1\t_\t_\tSYM\tNFP\t_\t_\t_\t_\t_
2\tNew York\t_\tPROPN\t_\t_\t_\t_\t_\t_
";

const TREES: &str = "(3 (2 8\u{a0}1\\/2) (4 (2 is) (4 fun)))\n( (S (NP it)\n    (VP works) (. .)))\n";

#[test]
fn conllu_keeps_the_words_of_the_basic_tree() {
    let sentences = conllu::parse(CONLLU).unwrap();
    let words: Vec<Vec<_>> = sentences
        .iter()
        .map(|words| words.iter().map(|word| (&*word.form, &*word.upos, word.head)).collect())
        .collect();
    let first = vec![("Do", "AUX", Some(3)), ("n't", "PART", Some(3)), ("#go", "VERB", Some(0))];
    assert_eq!(words, [first, vec![("_", "SYM", None), ("New York", "PROPN", None)]]);
}

#[test]
fn trees_are_read_across_lines_and_split_at_ascii_spaces_only() {
    let leaf = |label: &str, word: &str| Tree::leaf(label.to_owned(), word.to_owned());
    let sentiment = Tree::branch(
        "3".into(),
        leaf("2", "8\u{a0}1\\/2"),
        [Tree::branch("4".into(), leaf("2", "is"), [leaf("4", "fun")])],
    );
    let syntax = Tree::branch("S".into(), leaf("NP", "it"), [leaf("VP", "works"), leaf(".", ".")]);
    assert_eq!(trees::parse(TREES).unwrap(), [sentiment, Tree::branch(String::new(), syntax, [])]);
}

#[test]
fn the_way_a_file_was_saved_makes_no_difference() {
    for bytes in as_editors_save(CONLLU) {
        assert_eq!(in_a_file(&bytes, conllu::read).unwrap(), conllu::parse(CONLLU).unwrap());
        assert_eq!(in_a_file(&gzip(&bytes), conllu::read).unwrap(), conllu::parse(CONLLU).unwrap());
    }
    for bytes in as_editors_save(TREES) {
        assert_eq!(in_a_file(&bytes, trees::read).unwrap(), trees::parse(TREES).unwrap());
    }
}

#[test]
fn broken_text_is_refused_with_its_line_and_cause() {
    let broken_conllu = [
        ("2\tn't\tnot", "2 n't not", "line 4: expected 10 columns separated by tabs, but found 8"),
        ("2\tn't", "4\tn't", "line 4: expected the ID 1 or 2, but found \"4\""),
        ("\t0\troot", "\tnone\troot", "line 6: the head, \"none\", is neither a number nor _"),
        ("\t3\taux", "\t4\taux", "line 3: the head is word 4, but the sentence ends at word 3"),
        ("PROPN\t_\t_\t_", "PROPN\t_\t_\t3", "line 9: the head is word 3, but the sentence ends at word 2"),
        (
            "UPOS XPOS",
            "XPOS UPOS",
            "line 1: this is CoNLL-U Plus with other columns than ID FORM LEMMA UPOS XPOS FEATS \
                                    HEAD DEPREL DEPS MISC",
        ),
        (CONLLU, "# text = none\n", "line 1: there are no words"),
        ("2\tNew", "2.0\tNew", "line 9: expected the ID 1 or 2, but found \"2.0\""),
        ("\tSYM", "\t", "line 8: column 4 is empty; write _ for no value"),
    ];
    for (sound, broken, message) in broken_conllu {
        assert_eq!(conllu::parse(&CONLLU.replace(sound, broken)).unwrap_err().to_string(), message);
    }
    let broken_trees = [
        ("(1 a)\n(2 (1 a)\n(1 b)", "line 2: the tree that starts here is never closed"),
        ("(1 a))", "line 1: \")\" stands outside any tree"),
        ("(1 a b)", "line 1: the word \"b\" needs brackets and a label of its own"),
        ("(1 (1 a) b)", "line 1: the word \"b\" needs brackets and a label of its own"),
        (" \n", "line 1: there are no trees"),
        ("\n(1)", "line 2: a node has neither a word nor children"),
    ];
    for (text, message) in broken_trees {
        assert_eq!(trees::parse(text).unwrap_err().to_string(), message);
    }
    let latin1 = in_a_file(b"(1 \xef\xbf\xbd)\n(1 caf\xe9)", trees::read).unwrap_err().to_string();
    assert!(latin1.ends_with(", line 2: the text is not UTF-8; save it as UTF-8"), "{latin1}");
    assert!(
        conllu::read("absent.conllu").unwrap_err().to_string().starts_with("cannot read absent.conllu: ")
    );
}

#[test]
fn a_file_that_is_not_text_is_refused_as_what_it_is() {
    let others: [(&[u8], &str); 6] = [
        (b"PK\x03\x04", "a zip archive"),
        (b"BZh91AY&SY", "packed with bzip2"),
        (b"\xfd7zXZ\0", "packed with xz"),
        (b"\x28\xb5\x2f\xfd", "packed with zstd"),
        (b"a\0 \0O\0", "UTF-16 without a byte order mark"),
        (b"\0\0\x08\x01\0\0\0\x02\x09\x01", "not text"),
    ];
    for (bytes, cause) in others {
        let error = in_a_file(bytes, conll::read).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_tree_of_any_depth_needs_only_a_small_stack() {
    const DEPTH: usize = 100_000;
    let work = || {
        let text = format!("{}(x word){}", "(x (x left) ".repeat(DEPTH - 1), ")".repeat(DEPTH - 1));
        let tree = in_a_file(text.as_bytes(), trees::read).unwrap().remove(0);
        let depth =
            tree.fold(|_, under| if let Under::Children(&[_, right]) = under { right + 1 } else { 1 });
        assert_eq!((depth, tree.size(), tree.words().count()), (DEPTH, 2 * DEPTH - 1, DEPTH));
        assert!(tree.clone() == tree && tree.map(String::clone, |word| word.to_uppercase()) != tree);
        assert_eq!(format!("{tree:?}").matches("left").count(), DEPTH - 1);
        assert_eq!(trees::parse(&text[..text.len() - 1]).unwrap_err().line(), Some(1));
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap();
}

const CONLL: &str =
    "-DOCSTART- -X- O\n\n# SYM O\n8\u{a0}1/2 CD B-NUM\n\nOslo NNP B-LOC\n-DOCSTART- O\n. . O\n";

#[test]
fn conll_is_split_into_sentences_and_columns() {
    let sentences = conll::parse(CONLL).unwrap();
    let tokens: Vec<Vec<_>> = sentences
        .iter()
        .map(|tokens| {
            tokens.iter().map(|token| (token.word(), token.column(1).unwrap(), token.tag())).collect()
        })
        .collect();
    let first = vec![("#", "SYM", "O"), ("8\u{a0}1/2", "CD", "B-NUM")];
    assert_eq!(tokens, [first, vec![("Oslo", "NNP", "B-LOC")], vec![(".", ".", "O")]]);
    assert_eq!(sentences[0][0].column(3), None);
    assert_eq!(conll::parse("New York\tB-LOC\n").unwrap()[0][0].word(), "New York");
    let respaced =
        [(" ", "\t"), (" ", "   "), ("\n\n", "\n\t\n\n")].map(|(old, new)| CONLL.replace(old, new));
    let single_spaced =
        as_editors_save(CONLL).into_iter().filter(|bytes| *bytes != CONLL.replace('\n', "\n\n").as_bytes());
    for bytes in single_spaced.chain(respaced.map(String::into_bytes)) {
        assert_eq!(in_a_file(&bytes, conll::read).unwrap(), sentences);
    }
}

#[test]
fn broken_conll_names_its_line() {
    for (text, message) in [
        ("\na DT O\n\nb O\n", "line 4: expected 3 columns, as in line 2, but found 2"),
        ("\n", "line 1: there are no words"),
        ("\ta\tO\n\tb\tO\n", "line 1: there are no words"),
        (
            "Corpus 2024\n\nOslo B-LOC\nsleeps O\n",
            "line 1: this line is probably a title or a header, since \"2024\" is unlike every other tag; remove it",
        ),
        (
            "word\ttag\nOslo\tNNP\nsleeps\tVBZ\n",
            "line 1: this line is probably a title or a header, since \"tag\" is unlike every other tag; remove it",
        ),
        ("\"a\"\t\"O\"\n", "line 1: the tag \"O\" is in quotes; save the file without them"),
        ("a,O\n", "line 1: expected a word and a tag, separated by a space or a tab"),
        (
            "a O\n\nb O\n\n\n\nc O\n",
            "line 2: a blank line follows every word; keep blank lines between sentences only",
        ),
    ] {
        assert_eq!(conll::parse(text).unwrap_err().to_string(), message);
    }
}

#[test]
fn conll_skips_comments_before_a_sentence() {
    for tokens in ["Oslo NNP B-NP B-LOC\n# # O O\n", "#\tO\n#tag\tO\n", "# = O\n", "# SYM Case=Nom O\n"] {
        let expected = conll::parse(&format!("{tokens}\n{tokens}")).unwrap();
        assert_eq!(expected.concat().len(), 2 * tokens.lines().count());
        for comment in ["# id = 7\n", "# newdoc id = a\n# text = a\tb\n", "# id=7\n"] {
            assert_eq!(conll::parse(&format!("{comment}{tokens}\n{comment}{tokens}")).unwrap(), expected);
        }
    }
    assert_eq!(conll::parse("# newpar\na\tO\n").unwrap(), conll::parse("a\tO\n").unwrap());
}

#[test]
fn conll_keeps_empty_and_whitespace_cells() {
    let sentences = conll::parse("a\t\tx\tO\n \tSP\t\tO\n\t\t\tO\n").unwrap();
    let columns = sentences[0].iter().map(|token| [0, 1, 2, 3].map(|index| token.column(index).unwrap()));
    assert_eq!(Vec::from_iter(columns), [["a", "", "x", "O"], [" ", "SP", "", "O"], ["", "", "", "O"]]);
}
