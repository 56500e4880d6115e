//! Finds the values that `serde_json` writes as `null` although they are not `None`, at any depth.

use serde::ser::{self, Error as _, Serialize};
use serde_json::{Error, Result};

/// Returns an error if `value` contains a NaN, an infinity, or a `Some` whose content is written as `null`.
pub(super) fn check_value(value: &(impl Serialize + ?Sized)) -> Result<()> {
    value.serialize(Checker { is_in_some: false })
}

/// A serializer without output.
struct Checker {
    /// Whether the value is the direct content of a `Some`.
    is_in_some: bool,
}

/// Defines methods that ignore their arguments and return `$result`.
macro_rules! accept {
    ($output:ty = |$checker:pat_param| $result:expr; $($method:ident($($argument:ty),*))*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<$output> {
            let $checker = self;
            $result
        }
    )*};
}

impl ser::Serializer for Checker {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    accept! { () = |_| Ok(());
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_unit_variant(&'static str, u32, &'static str)
    }

    accept! { () = |checker| checker.serialize_unit(); serialize_none() serialize_unit_struct(&'static str) }

    accept! { Self = |checker| Ok(checker);
        serialize_seq(Option<usize>) serialize_map(Option<usize>) serialize_tuple(usize)
        serialize_tuple_struct(&'static str, usize) serialize_struct(&'static str, usize)
        serialize_tuple_variant(&'static str, u32, &'static str, usize)
        serialize_struct_variant(&'static str, u32, &'static str, usize)
    }

    fn serialize_f32(self, number: f32) -> Result<()> {
        self.serialize_f64(number.into())
    }

    fn serialize_f64(self, number: f64) -> Result<()> {
        match number.is_finite() {
            true => Ok(()),
            false => Err(Error::custom(format!(
                "JSON cannot represent {number}; store it with with_array, or as a string"
            ))),
        }
    }

    fn serialize_unit(self) -> Result<()> {
        match self.is_in_some {
            false => Ok(()),
            true => {
                Err(Error::custom("JSON cannot distinguish Some(None) or Some(()) from None; use an enum"))
            }
        }
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        value.serialize(Checker { is_in_some: true })
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result<()> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        value: &T,
    ) -> Result<()> {
        check_value(value)
    }
}

/// Implements the traits of compound values by checking each element.
macro_rules! check_elements {
    ($($compound:ident: $($method:ident($($key:ty)?)),+;)*) => {$(
        impl ser::$compound for Checker {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $key,)? value: &T) -> Result<()> {
                check_value(value)
            })+

            fn end(self) -> Result<()> {
                Ok(())
            }
        }
    )*};
}

check_elements! {
    SerializeSeq: serialize_element();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeMap: serialize_key(), serialize_value();
    SerializeStruct: serialize_field(&'static str);
    SerializeStructVariant: serialize_field(&'static str);
}
