//! The elements of a binary array, as the number type that the caller asks for.

use std::fmt::Debug;
use std::io::Read;

use ndarray::ArrayD;
use num_traits::{NumCast, ToPrimitive};

use crate::{Fault, Limit, input, memory};

/// How many bytes are read at a time. The size of any element divides it.
const PIECE: u64 = 1 << 16;

/// Reads the rest of `input` as an array of this `shape`, whose elements take `N` bytes each. An integer type must hold
/// each element exactly. A float type may round, but not overflow.
pub(crate) fn read<const N: usize, Stored: ToPrimitive + Copy + Debug, T: NumCast>(
    input: &mut dyn Read,
    shape: &[usize],
    decode: impl Fn([u8; N]) -> Stored,
) -> Result<ArrayD<T>, Fault> {
    let may_round = T::from(0.5).and_then(|half| half.to_f64()) == Some(0.5);
    let is_finite = |number: Option<f64>| number.is_some_and(f64::is_finite);
    let mut elements = Vec::new();
    for_each_piece(input, shape, N as u64, &mut |bytes| {
        let (piece, len) = (bytes.as_chunks().0, elements.len());
        // The memory doubles with what is really there, and ends at what the header says.
        if len == elements.capacity() {
            let more = len.max(piece.len()).min(shape.iter().product::<usize>() - len);
            elements.try_reserve_exact(more).map_err(memory::refused)?;
        }
        for stored in piece.iter().map(|&bytes| decode(bytes)) {
            let Some(element) = T::from(stored).filter(|element| {
                element.to_f64() == stored.to_f64()
                    || (may_round && is_finite(element.to_f64()) == is_finite(stored.to_f64()))
            }) else {
                let (index, name) = (elements.len(), std::any::type_name::<T>());
                return Err(Fault::Format(format!(
                    "element {index} is {stored:?}, which {name} cannot hold"
                )));
            };
            elements.push(element);
        }
        Ok(())
    })?;
    Ok(ArrayD::from_shape_vec(shape, elements).expect("there are as many elements as the shape has"))
}

fn for_each_piece(
    input: &mut dyn Read,
    shape: &[usize],
    element_size: u64,
    visit: &mut dyn FnMut(&[u8]) -> Result<(), Fault>,
) -> Result<(), Fault> {
    // An empty axis counts as 1, since the strides of the others must not overflow either.
    let span = shape.iter().fold(element_size, |span, &extent| span.saturating_mul(extent.max(1) as u64));
    Limit::ArrayFile.check(span, format_args!("the shape {shape:?}"))?;
    isize::try_from(span).map_err(memory::refused)?;
    let size = if shape.contains(&0) { 0 } else { span };
    let (mut found, mut bytes) = (0, memory::with_capacity(PIECE as usize)?);
    while found < size {
        let wanted = PIECE.min(size - found);
        found += input::take(input, wanted, &mut bytes)?;
        if (bytes.len() as u64) < wanted {
            return Err(Fault::Format(format!(
                "the file is cut short: the shape {shape:?} needs {size} bytes, and there are {found}"
            )));
        }
        visit(&bytes)?;
        bytes.clear();
    }
    match input::take(input, 1, &mut bytes)? {
        0 => Ok(()),
        _ => Err(Fault::Format(format!("the file goes on after the {size} bytes of the shape {shape:?}"))),
    }
}
