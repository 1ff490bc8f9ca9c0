//! Lets stored forms leave out the fields that have their default values.

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
