//! A list of steps that takes up all the rest of the input.

use std::ops::Deref;

use arbitrary::{Arbitrary, Result, Unstructured};

/// A `Vec` would end at each step with even odds, and seldom grow long enough to get anywhere.
#[derive(Debug)]
pub struct Script<T>(Vec<T>);

impl<'a, T: Arbitrary<'a>> Arbitrary<'a> for Script<T> {
    fn arbitrary(input: &mut Unstructured<'a>) -> Result<Self> {
        let steps = std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary()));
        steps.collect::<Result<_>>().map(Self)
    }
}

impl<T> Deref for Script<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}
