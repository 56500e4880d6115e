//! What goes into a checkpoint, and how it gets to the disk.

use std::io::Write;

use lockgrad_data::{Augmenter, Shuffler, Vocabulary, write_atomically};
use ndarray::Array3;
use serde_json::{from_str, to_string};

#[test]
fn each_epoch_deals_every_example_once_in_a_new_order() {
    let (examples, mut shuffler) = ((0..50).collect::<Vec<_>>(), Shuffler::new(1));
    let (first, second) = (shuffler.batches(&examples, 16), shuffler.batches(&examples, 16));
    assert_eq!(first.iter().map(Vec::len).collect::<Vec<_>>(), [16, 16, 16, 2]);
    assert!(first != second && first == Shuffler::new(1).batches(&examples, 16));
    let mut dealt: Vec<i32> = first.into_iter().flatten().copied().collect();
    dealt.sort_unstable();
    assert_eq!(dealt, examples);
}

/// A checkpoint stores only the seed and the position, so another order would change a resumed epoch.
#[test]
fn shuffle_order_is_pinned() {
    let (examples, mut shuffler) = (Vec::from_iter(0..10), Shuffler::new(7));
    for expected in [[9, 1, 3, 0, 8, 5, 4, 6, 7, 2], [8, 2, 3, 9, 7, 0, 5, 6, 4, 1]] {
        assert_eq!(shuffler.batches(&examples, 10), [expected.each_ref()]);
    }
}

#[test]
fn a_restored_shuffler_goes_on_where_it_stood() {
    let (examples, mut whole) = ((0..10).collect::<Vec<_>>(), Shuffler::new(7));
    let (mut shuffler, mut saved) = (whole.clone(), to_string(&whole).unwrap());
    for epoch in 0..3 {
        for want in whole.batches(&examples, 4).into_iter().map(Some).chain([None]) {
            let mut restored: Shuffler = from_str(&saved).unwrap();
            assert_eq!(restored.epoch(), epoch);
            assert_eq!(restored.next_batch(&examples, 4), want);
            assert_eq!(shuffler.next_batch(&examples, 4), want);
            saved = to_string(&restored).unwrap();
        }
    }
    shuffler.next_batch(&examples, 4);
    assert_eq!(to_string(&shuffler).unwrap(), r#"{"seed":7,"epoch":3,"position":4}"#);
    assert_eq!(shuffler.clone().next_batch(&examples[..2], 4), None);
    assert_eq!(shuffler.batches(&examples, 4), whole.batches(&examples, 4)[1..]);
}

#[test]
fn a_restored_augmenter_goes_on_where_it_stood() {
    let image = Array3::from_shape_fn((1, 9, 9), |(_, row, column)| 9 * row + column);
    let change = |augmenter: &mut Augmenter| {
        let flipped = augmenter.random_flip(&image);
        augmenter.random_crop(flipped, [2, 2], 0).unwrap()
    };
    let mut augmenter = Augmenter::new(7);
    change(&mut augmenter);
    let saved = to_string(&augmenter).unwrap();
    assert_eq!(saved, r#"{"seed":7,"draws":2}"#);
    let mut restored = from_str(&saved).unwrap();
    assert!((0..20).all(|_| change(&mut restored) == change(&mut augmenter)));
}

#[test]
fn a_vocabulary_is_saved_as_a_list() {
    let words = Vocabulary::from_iter(["b", "a"]);
    assert_eq!(to_string(&words).unwrap(), r#"["b","a"]"#);
    assert_eq!(from_str::<Vocabulary>(r#"["b","a"]"#).unwrap(), words);
    assert_ne!(from_str::<Vocabulary>(r#"["a","b"]"#).unwrap(), words);
    let error = from_str::<Vocabulary>(r#"["a","b","a"]"#).unwrap_err();
    assert_eq!(error.to_string(), "the vocabulary has \"a\" twice");
}

#[test]
fn a_file_is_replaced_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    write_atomically(&path, |file| file.write_all(b"old")).unwrap();
    let failed = write_atomically(&path, |file| {
        file.write_all(&[0; 100_000])?;
        assert_eq!(std::fs::read(&path)?, b"old");
        Err(std::io::Error::other("the disk is full"))
    });
    assert_eq!(failed.unwrap_err().to_string(), format!("cannot write {}: the disk is full", path.display()));
    assert_eq!(std::fs::read(&path).unwrap(), b"old");
    write_atomically(&path, |file| file.write_all(b"new")).unwrap();
    assert_eq!(std::fs::read(&path).unwrap(), b"new");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    assert!(write_atomically(&folder, |_| Ok(())).unwrap_err().to_string().ends_with("not an ordinary file"));
}

#[cfg(unix)]
#[test]
fn links_and_permissions_are_as_after_an_ordinary_write() {
    let folder = tempfile::tempdir().unwrap();
    let [plain, atomic, link] = ["plain", "atomic", "link"].map(|name| folder.path().join(name));
    std::fs::write(&plain, "old").unwrap();
    std::os::unix::fs::symlink(&plain, &link).unwrap();
    write_atomically(&atomic, |_| Ok(())).unwrap();
    assert_eq!(atomic.metadata().unwrap().permissions(), plain.metadata().unwrap().permissions());
    write_atomically(&link, |file| file.write_all(b"new")).unwrap();
    assert_eq!(std::fs::read(&plain).unwrap(), b"new");
}

#[cfg(unix)]
#[test]
fn dangling_symlink_is_followed() {
    use std::os::unix::fs::symlink;
    let directory = tempfile::tempdir().unwrap();
    let [first, second, target, cycle] =
        ["first", "second", "target", "cycle"].map(|name| directory.path().join(name));
    symlink(&second, &first).unwrap();
    symlink("target", &second).unwrap();
    write_atomically(&first, |file| file.write_all(b"new")).unwrap();
    assert!(first.is_symlink() && second.is_symlink());
    assert_eq!(std::fs::read(target).unwrap(), b"new");
    symlink("cycle", &cycle).unwrap();
    let error = write_atomically(&cycle, |_| Ok(())).unwrap_err();
    assert!(error.to_string().ends_with("too many levels of symbolic links"), "{error}");
}
