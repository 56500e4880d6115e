//! NumPy's files.

#![cfg(feature = "numpy")]

mod common;

use std::io::{Cursor, Write};

use common::{assert_error, in_a_file};
use lockgrad_data::{npy, npz};
use ndarray::{arr0, array, s};

/// From `numpy.savez_compressed`: `[[0, 1, 2], [3, 4, 100]]` in each dtype, named by it, and in Fortran order.
const DTYPES: &[u8] = include_bytes!("fixtures/dtypes.npz");

fn file(dtype: &str, shape: &str, elements: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {dtype}, 'fortran_order': False, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), elements].concat()
}

#[test]
fn every_dtype_byte_order_and_layout_is_read() {
    let arrays = in_a_file(DTYPES, npz::read::<i32>).unwrap();
    assert_eq!(arrays.len(), 22);
    for (name, array) in arrays {
        let want = if name == "|b1" { array![[0, 1, 1], [1, 1, 1]] } else { array![[0, 1, 2], [3, 4, 100]] };
        assert_eq!((array.is_standard_layout(), array), (true, want.into_dyn()), "{name}");
    }
    let large = file("'>i8'", "()", &(i64::MIN + 1).to_be_bytes());
    assert_eq!(in_a_file(&large, npy::read::<i64>).unwrap(), arr0(i64::MIN + 1).into_dyn());
}

#[test]
fn what_numpy_forgives_is_read_as_there() {
    let python_2 = file("'<i2'", "(1L, 2L)", &[1, 0, 2, 0]);
    assert_eq!(in_a_file(&python_2, npy::read::<u8>).unwrap(), array![[1, 2]].into_dyn());
    let truths = file("'|b1'", "(3,)", &[0, 1, 255]);
    assert_eq!(in_a_file(&truths, npy::read::<u8>).unwrap(), array![0, 1, 1].into_dyn());
}

#[test]
fn every_half_precision_number_is_read() {
    let bytes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let numbers = in_a_file(&file("'<f2'", "(65536,)", &bytes), npy::read::<f64>).unwrap();
    for (bits, got) in (0..).zip(numbers) {
        let want = match (bits >> 10 & 31, f64::from(bits & 1023) / 1024.0) {
            (0, fraction) => fraction / 16384.0,
            (31, fraction) => {
                if fraction == 0.0 {
                    f64::INFINITY
                } else {
                    f64::NAN
                }
            }
            (exponent, fraction) => (1.0 + fraction) * f64::from(1 << exponent) / 32768.0,
        };
        assert!(got == if bits < 0x8000 { want } else { -want } || got.is_nan() && want.is_nan(), "{bits:x}");
    }
}

#[test]
fn what_is_written_is_read_back() {
    let (folder, array) =
        (tempfile::tempdir().unwrap(), array![[0.1f32, -2.0, 3.0], [4.0, 5.0, f32::INFINITY]]);
    let path = folder.path().join("arrays");
    let views = [array.view(), array.t(), array.slice(s![.., ..;-2]), array.slice(s![..0, ..])];
    for view in views {
        npy::write(&path, view).unwrap();
        assert_eq!(npy::read::<f32>(&path).unwrap(), view.into_dyn());
    }
    let names = ["layer.weight", "b/c", "größe", "a.npy"];
    npz::write(&path, names.into_iter().zip(views)).unwrap();
    assert_error(npz::write(&path, [("twice", &array), ("twice", &array)]), "two arrays are named \"twice\"");
    let want = names.into_iter().zip(views).map(|(name, view)| (name.to_owned(), view.to_owned().into_dyn()));
    assert_eq!(npz::read::<f32>(&path).unwrap(), want.collect::<Vec<_>>());
}

#[test]
fn broken_files_name_their_cause() {
    let broken: [(&[u8], &str); 12] = [
        (b"<html>", "not an NPY file"),
        (DTYPES, "`npz::read`"),
        (b"\x93NUMPY\x02\x00\x10\x27\0\0{", "cut short"),
        (b"\x93NUMPY\x02\x00\x11\x27\0\0{", "a header of 10001 bytes is past the limit of 10000 bytes"),
        (&file("'|u1'", "(10000000000,)", &[1]), "needs 10000000000 bytes, and there are 1"),
        (&file("'|u1'", "(9999999999, 9999999999)", &[]), "is past the limit of 16 GiB"),
        (&file("'|u1'", "(1,)", &[1, 2]), "goes on"),
        (&file("'|i1'", "(2,)", &[1, 255]), "element 1 is -1, which u8 cannot hold"),
        (&file("'<f2'", "(1,)", &[0, 0x3e]), "element 0 is 1.5"),
        (&file("'|O'", "(1,)", &[]), "the dtype \"|O\" is not a real number"),
        (&file("'<M8[s]'", "(1,)", &[]), "the dtype \"<M8[s]\" is not a real number"),
        (&file("[('a', '<f4')]", "(1,)", &[]), "a record"),
    ];
    for (bytes, cause) in broken {
        let error = in_a_file(bytes, npy::read::<u8>).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(in_a_file(&DTYPES[..999], npz::read::<u8>).unwrap_err().to_string().contains("cut short"));
    let mut damaged = DTYPES.to_vec();
    damaged[90] ^= 1;
    assert!(in_a_file(&damaged, npz::read::<u8>).unwrap_err().to_string().contains("in the array \"|b1\""));
}

#[test]
fn numeric_arrays_are_read_beside_other_entries() {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in [
        ("names.npy", file("'|S2'", "(1,)", b"ab")),
        ("counts.npy", file("'|u1'", "(2,)", &[3, 4])),
        ("config.npy", file("'|O'", "()", b"\x80\x04N.")),
    ] {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(&bytes).unwrap();
    }
    in_a_file(&archive.finish().unwrap().into_inner(), |path| {
        let arrays = npz::read_only::<u8>(&path, |name| name == "counts").unwrap();
        assert_eq!(arrays, [("counts".into(), array![3, 4].into_dyn())]);
        assert_error(npz::read::<u8>(&path), "up to 64 bits; `npz::read_only` reads the other arrays");
    });
}
