//! What the inner loop asks of an instruction set, and which one a product gets.
//!
//! The loop works on words of 32 bits, carried as f32: one float, a pair of bf16, or four bytes.

use fearless_simd::{dispatch, f32x16, prelude::*};

use super::left::RUN;
use super::strip::{self, QUADS, Quad, Target};
use super::{LANES, Panel, Write};
use crate::runtime::backend::cpu::grid::Grid;
use crate::runtime::backend::cpu::simd::Level;

/// How both operands are written for the inner loop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Floats,
    /// Of bf16.
    Pairs,
    /// The weights' own 4-bit codes, and activations rounded to bytes in blocks of `RUN`. Each
    /// block ends with one more quad: on the left its scale and its sum, and on the right the
    /// weights' scale and bias.
    Bytes,
}

/// Some rows of the left operand times as many panels as the kernel takes at once.
pub struct Product<'a, 'b> {
    pub copy: &'a [Quad],
    pub panels: &'a [Panel; 2],
    pub form: Form,
    /// In values, not words.
    pub depth: usize,
    pub target: Target<'a, 'b>,
}

pub trait Floats: Copy {
    type Vector: Copy;

    fn load(self, lanes: &[f32; LANES]) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> [f32; LANES];
    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
}

pub type Vector<D> = <<D as Dot>::Floats as Floats>::Vector;

pub trait Dot: Copy {
    type Floats: Floats;
    /// Whether it is for `Form::Bytes`.
    const IS_INTEGER: bool = false;

    fn floats(self) -> Self::Floats;
    /// Adds the product of two words to `sum`, in each lane.
    fn step(self, left: Vector<Self>, right: Vector<Self>, sum: Vector<Self>) -> Vector<Self>;

    /// A sum as floats.
    #[inline(always)]
    fn finish(self, sum: Vector<Self>) -> Vector<Self> {
        sum
    }
}

impl<F: Floats> Dot for F {
    type Floats = F;

    #[inline(always)]
    fn floats(self) -> F {
        self
    }

    #[inline(always)]
    fn step(self, left: F::Vector, right: F::Vector, sum: F::Vector) -> F::Vector {
        self.mul_add(left, right, sum)
    }
}

#[derive(Clone, Copy)]
pub struct Portable<S>(pub S);

impl<S: Simd> Floats for Portable<S> {
    type Vector = f32x16<S>;

    #[inline(always)]
    fn load(self, lanes: &[f32; LANES]) -> f32x16<S> {
        f32x16::load_array_ref(self.0, lanes)
    }

    #[inline(always)]
    fn store(self, vector: f32x16<S>) -> [f32; LANES] {
        vector.to_array()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> f32x16<S> {
        f32x16::splat(self.0, value)
    }

    #[inline(always)]
    fn add(self, a: f32x16<S>, b: f32x16<S>) -> f32x16<S> {
        a + b
    }

    #[inline(always)]
    fn mul_add(self, a: f32x16<S>, b: f32x16<S>, sum: f32x16<S>) -> f32x16<S> {
        a.mul_add(b, sum)
    }
}

/// What a processor can multiply in, beside f32.
#[derive(Clone, Copy, Default)]
pub struct Shortcuts {
    pub pairs: bool,
    pub bytes: bool,
}

impl Level {
    /// Without a kernel in bytes that gets a small product wrong here.
    pub fn shortcuts(self) -> Shortcuts {
        #[cfg(target_arch = "x86_64")]
        let (pairs, bytes) = match self.avx512 {
            Some(it) if it.has_vnni => (it.has_bf16, true),
            _ => (false, self.vectors.as_avx2().is_some()),
        };
        #[cfg(target_arch = "aarch64")]
        let (pairs, bytes) = (false, self.dot_products.is_some());
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let (pairs, bytes) = (false, false);
        Shortcuts { pairs, bytes: bytes && self.multiplies_bytes_rightly() }
    }

    /// How many panels `run` takes.
    pub fn panels_at_once(self, _form: Form) -> usize {
        #[cfg(target_arch = "x86_64")]
        if self.avx512.is_some_and(|it| it.has_vnni || _form == Form::Floats) {
            return 2;
        }
        1
    }

    /// `product.form` is f32 or one of the level's shortcuts.
    pub fn run(self, product: Product) {
        #[cfg(target_arch = "x86_64")]
        match (product.form, self.avx512, self.vectors.as_avx2()) {
            (Form::Floats, Some(avx512), _) => return avx512.times_floats(product),
            (Form::Pairs, Some(avx512), _) => return avx512.times_pairs(product),
            (Form::Bytes, Some(avx512), _) if avx512.has_vnni => {
                return avx512.times_bytes(product);
            }
            (Form::Bytes, _, Some(avx2)) => {
                return avx2.vectorize(
                    #[inline(always)]
                    || strip::times_panels::<_, 1>(super::x86::Avx2Bytes(avx2), product),
                );
            }
            _ => {}
        }
        #[cfg(target_arch = "aarch64")]
        if let (Form::Bytes, Some(neon)) = (product.form, self.dot_products) {
            return neon.times_bytes(product);
        }
        dispatch!(self.vectors, simd => strip::times_panels::<_, 1>(Portable(simd), product));
    }

    /// One row by one block, against plain integer arithmetic.
    fn multiplies_bytes_rightly(self) -> bool {
        let (mut rng, words) = (fastrand::Rng::with_seed(0), RUN / 4);
        let (mut copy, mut panels) =
            ([Quad::default(); QUADS], Box::new([Panel::new(), Panel::new()]));
        let mut expected = [0.0; LANES];
        for word in 0..words {
            let left: [i8; 4] = std::array::from_fn(|_| rng.i8(-127..));
            copy.as_flattened_mut()[word] = bytemuck::cast(left);
            for (lane, expected) in panels[0].0[word].iter_mut().zip(&mut expected) {
                let codes: [i8; 4] = std::array::from_fn(|_| rng.i8(0..16));
                *lane = bytemuck::cast(codes);
                *expected +=
                    left.iter().zip(codes).map(|(&a, b)| f32::from(a) * f32::from(b)).sum::<f32>();
            }
        }
        (copy.as_flattened_mut()[words], panels[0].0[words]) = (1.0, [1.0; LANES]);
        let mut found = [0.0; LANES];
        let target = Target {
            out: &mut Grid::new(&mut found, LANES),
            row: 0,
            first_col: 0,
            write: Write::Replace,
        };
        self.run(Product { copy: &copy, panels: &panels, form: Form::Bytes, depth: RUN, target });
        found == expected
    }
}
