//! Loads and stores of a vector's first lanes, which `fearless_simd` lacks. They move 32-bit words, so one copy serves
//! both precisions.
//!
//! They are inlined in thousands of places. So the instruction set is told by its width, which is a constant, and the
//! compiler never sees the branch that is not taken.

use std::arch::x86_64::*;
use std::mem::transmute_copy;

use fearless_simd::prelude::*;

use crate::Real;
use crate::real::{Vector, lanes};

/// Only AVX2 and AVX-512 have vectors this wide.
pub const fn exists<S: Simd>() -> bool {
    lanes::<S, f32>() >= 8
}

/// # Safety
/// The CPU must have AVX2.
#[inline(always)]
unsafe fn first_words(words: usize) -> __m256i {
    // SAFETY: the caller's promise.
    unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(words as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
}

/// # Safety
/// Masks must [exist](exists), `count` must be less than a vector, and that many elements must be readable.
#[inline(always)]
pub unsafe fn load<S: Simd, T: Real>(simd: S, start: *const T, count: usize) -> Vector<S, T> {
    let words = count * size_of::<T>() / 4;
    // SAFETY: the token proves the instruction set, lanes outside the mask are not read, and any bits are numbers.
    <Vector<S, T>>::load_array(simd, unsafe {
        if const { lanes::<S, f32>() == 16 } {
            transmute_copy(&_mm512_maskz_loadu_epi32(!(u16::MAX << words), start.cast()))
        } else {
            transmute_copy(&_mm256_maskload_epi32(start.cast(), first_words(words)))
        }
    })
}

/// # Safety
/// Masks must [exist](exists), `count` must be less than a vector, and that many elements must be writable.
#[inline(always)]
pub unsafe fn store<S: Simd, T: Real>(start: *mut T, count: usize, vector: Vector<S, T>) {
    let (words, elements) = (count * size_of::<T>() / 4, vector.to_array());
    // SAFETY: the token proves the instruction set, and lanes outside the mask are not written.
    unsafe {
        if const { lanes::<S, f32>() == 16 } {
            _mm512_mask_storeu_epi32(start.cast(), !(u16::MAX << words), transmute_copy(&elements));
        } else {
            _mm256_maskstore_epi32(start.cast(), first_words(words), transmute_copy(&elements));
        }
    }
}
