//! The two types that activations are kept in. Kernels compute in f32 whichever it is.

use super::grid::Grid;

/// The upper half of an f32's bits. Unlike those of `half`, its conversions vectorise.
pub type Bf16 = u16;

pub trait Float: bytemuck::Pod + Send + Sync {
    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;

    /// `row` as f32, copied to `spare` if it must be.
    fn widened<'a>(row: &'a [Self], spare: &'a mut Vec<f32>) -> &'a [f32] {
        spare.resize(row.len(), 0.0);
        convert(row, spare);
        spare
    }

    fn edit(row: &mut [Self], spare: &mut Vec<f32>, change: impl FnOnce(&mut [f32])) {
        Self::widened(row, spare);
        change(spare);
        convert(spare, row);
    }

    /// The same grid, if it is of f32.
    fn as_wide<'a, 'b>(_grid: &'a mut Grid<'b, Self>) -> Option<&'a mut Grid<'b>> {
        None
    }
}

#[inline(always)]
pub fn convert<T: Float, U: Float>(from: &[T], to: &mut [U]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = U::narrow(from.widen());
    }
}

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }

    fn widened<'a>(row: &'a [f32], _: &'a mut Vec<f32>) -> &'a [f32] {
        row
    }

    fn edit(row: &mut [f32], _: &mut Vec<f32>, change: impl FnOnce(&mut [f32])) {
        change(row);
    }

    fn as_wide<'a, 'b>(grid: &'a mut Grid<'b>) -> Option<&'a mut Grid<'b>> {
        Some(grid)
    }
}

impl Float for Bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self) << 16)
    }

    /// To the nearest, and of two to the even one.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
        (if value.is_nan() { 0x7FC0 } else { rounded >> 16 }) as Self
    }
}

#[test]
fn narrowing_agrees_with_the_half_crate() {
    let mut rng = fastrand::Rng::with_seed(0);
    for bits in (0..100_000).flat_map(|_| [rng.u32(..), rng.u32(..) << 15]) {
        let (value, ours) = (f32::from_bits(bits), Bf16::narrow(f32::from_bits(bits)));
        assert!(
            ours == half::bf16::from_f32(value).to_bits()
                || ours.widen().is_nan() && value.is_nan()
        );
    }
}
