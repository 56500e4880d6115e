//! The random changes to images.

mod common;

use std::collections::HashSet;

use common::assert_error;
use lockgrad_data::Augmenter;
use ndarray::{Array3, array};

#[test]
fn crops_and_flips_reach_every_place_and_no_other() {
    let (mut augmenter, image) = (Augmenter::new(1), array![[[1, 2, 3]], [[4, 5, 6]]]);
    let crops: HashSet<Array3<i32>> =
        (0..300).map(|_| augmenter.random_crop(&image, [3, 2], 1).unwrap()).collect();
    let middles = [[0, 1, 0, 4], [1, 2, 4, 5], [2, 3, 5, 6], [3, 0, 6, 0]];
    assert_eq!(
        crops,
        middles.map(|[a, b, c, d]| array![[[0, 0], [a, b], [0, 0]], [[0, 0], [c, d], [0, 0]]]).into()
    );
    let far: HashSet<i32> =
        (0..999).map(|_| augmenter.random_crop(&image, [1, 1], 3).unwrap()[[0, 0, 0]]).collect();
    assert_eq!(far, [0, 1, 2, 3].into());
    let flips: HashSet<Array3<i32>> = (0..30).map(|_| augmenter.random_flip(&image).to_owned()).collect();
    assert_eq!(flips, [image.clone(), array![[[3, 2, 1]], [[6, 5, 4]]]].into());
    assert_error(
        augmenter.random_crop(&image, [2, 2], 0),
        "a crop of [2, 2] cannot be taken from an image of [1, 3]",
    );
    assert_error(augmenter.random_crop(&image, [1 << 40; 2], 1 << 41), "there is not enough memory");
}
