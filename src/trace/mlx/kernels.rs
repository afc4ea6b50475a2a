//! What each primitive allocates, reuses and dispatches when it is evaluated.

use super::PAGE_BYTES;
use super::layout::{Layout, elements};
use super::primitive::Primitive;
use crate::trace::Device;
use crate::trace::ledger::{Element, Shape, ValueType, bytes_of};
use crate::trace::machine::Chip;

const SORTED_IN_ONE_BLOCK: usize = 2048;

/// An evaluated input.
pub struct Operand<'a> {
    pub shape: &'a [usize],
    pub values: ValueType,
    pub layout: Layout,
    pub buffer_bytes: u64,
    /// Whether only this operation refers to the array and its buffer.
    pub is_unshared: bool,
}

/// The evaluation of one output of an operation.
pub struct Call<'a> {
    pub device: Device,
    pub chip: Chip,
    pub inputs: &'a [Operand<'a>],
    /// The output's place among its siblings.
    pub index: usize,
    pub shape: &'a Shape,
    pub values: ValueType,
}

/// Where an output's memory comes from. The indices are of inputs.
pub enum Memory {
    View(usize),
    Donated(usize),
    New,
}

pub struct Plan {
    pub memory: Memory,
    pub layout: Layout,
    /// They live until the command buffer ends, and count towards its size.
    pub temporaries: Vec<(Shape, ValueType)>,
    /// Each kernel counts towards the command buffer's limit (`backend/metal/device.cpp`).
    pub dispatches: usize,
    /// How much of the output counts towards the command buffer's size, if not all.
    pub bound_elements: Option<usize>,
}

impl Plan {
    fn new(memory: Memory, layout: Layout) -> Self {
        let dispatches = usize::from(!matches!(memory, Memory::View(_)));
        Self { memory, layout, temporaries: Vec::new(), dispatches, bound_elements: None }
    }

    /// Adds temporaries that each take one more kernel.
    pub fn with(mut self, temporaries: impl IntoIterator<Item = (Shape, ValueType)>) -> Self {
        for temporary in temporaries {
            self.temporaries.push(temporary);
            self.dispatches += 1;
        }
        self
    }

    fn dispatching(self, dispatches: usize) -> Self {
        Self { dispatches, ..self }
    }
}

impl Operand<'_> {
    pub fn copy(&self) -> (Shape, ValueType) {
        (self.shape.into(), self.values)
    }

    pub fn is_row_major(&self) -> bool {
        self.layout.is_row_major(self.shape)
    }

    fn is_scalar(&self) -> bool {
        self.layout.data_size == 1
    }

    fn has_dense_rows(&self) -> bool {
        self.layout.strides.last().is_none_or(|&it| it == 1) || self.shape.last() == Some(&1)
    }
}

impl Call<'_> {
    pub fn plan(&self, primitive: &Primitive) -> Plan {
        let (Some(first), shape) = (self.inputs.first(), self.shape) else { return self.fresh() };
        let view = |layout: Option<Layout>| {
            layout.map_or_else(|| self.fresh(), |layout| Plan::new(Memory::View(0), layout))
        };
        let on_metal = self.device == Device::Metal;
        match primitive {
            _ if shape.contains(&0) => self.fresh().dispatching(0),
            Primitive::Reshape => view(first.layout.reshaped(first.shape, shape)),
            Primitive::Transpose(axes) => view(first.layout.transposed(axes)),
            Primitive::Broadcast => view(Some(first.layout.broadcast(first.shape, shape))),
            Primitive::Slice(steps) => view(Some(first.layout.sliced(shape, steps))),
            Primitive::Split => view(Some(first.layout.split(shape))),
            Primitive::Contiguous => {
                view((first.is_row_major() && self.fills(first)).then(|| first.layout.clone()))
            }
            Primitive::Alias => match self.inputs.get(self.index) {
                Some(input) if input.shape == &shape[..] => {
                    Plan::new(Memory::View(self.index), input.layout.clone())
                }
                _ => view(Some(Layout::row_major(shape))),
            },
            Primitive::Elementwise => self.elementwise(),
            Primitive::Compiled => self.compiled(),
            Primitive::Full if first.is_scalar() => self.fresh(),
            Primitive::Full => self.elementwise(),
            // It copies each input into a view of the output (`backend/metal/slicing.cpp`).
            Primitive::Concatenate => {
                let copied = self.inputs.iter().map(|it| elements(it.shape)).filter(|&it| it > 0);
                let bound_elements = copied.clone().next();
                Plan { bound_elements, ..self.fresh().dispatching(copied.count()) }
            }
            Primitive::Pad => self.fresh().dispatching(2),
            Primitive::Update if first.is_row_major() && self.can_reuse(first) => self.over(0),
            Primitive::Update => self.fresh().dispatching(2),
            // It copies the handle of its input, which therefore is never donated
            // (`backend/metal/scan.cpp`).
            Primitive::Scan if on_metal => self.rowwise(first.layout.is_contiguous, false),
            Primitive::Scan => self.fresh(),
            Primitive::Softmax => self.rowwise(first.has_dense_rows(), first.is_unshared),
            Primitive::Norm if on_metal => {
                let mut axes = first.shape.iter().zip(&first.layout.strides).rev();
                let (width, rows) = (axes.next().map(|(size, _)| size), axes.next());
                let is_packed =
                    rows.is_none_or(|(&size, it)| size == 1 || *it == 0 || Some(it) == width);
                self.rowwise(first.has_dense_rows() && is_packed, first.is_unshared)
            }
            // The CPU device has no kernel for the norm, and takes its squares in f32.
            Primitive::Norm => self.fresh().with(vec![wide(shape); 1 + 2 * self.is_narrow()]),
            Primitive::Rope(dimensions) => self.rope(first, *dimensions),
            Primitive::Attention => self.attention(),
            // All its outputs are siblings, and each input that is not row-major is copied once
            // (`backend/metal/custom_kernel.cpp`).
            Primitive::Custom if self.index > 0 => {
                Plan { bound_elements: Some(elements(shape)), ..self.fresh().dispatching(0) }
            }
            Primitive::Custom => self.fresh().with(self.copies_unless(|it| it.is_row_major())),
            Primitive::Matmul => self.matmul(),
            Primitive::QuantizedMatmul { group, is_transposed } => {
                self.quantized_matmul(is_transposed.then_some(*group))
            }
            Primitive::GatherQuantizedMatmul => self.quantized_matmul(None),
            Primitive::Convolution => self.convolution(),
            // It merges blocks back and forth between two copies of the values and of their
            // indices (`backend/metal/sort.cpp`).
            Primitive::Sort(axis) if on_metal && shape.get(*axis) > Some(&SORTED_IN_ONE_BLOCK) => {
                let merges = shape[*axis].div_ceil(SORTED_IN_ONE_BLOCK).next_power_of_two().ilog2();
                let indices = (shape.clone(), Element::U32.into());
                let temporaries = [first.copy(), first.copy(), indices.clone(), indices];
                self.fresh().with(temporaries).dispatching(2 + 2 * merges as usize)
            }
            Primitive::Sort(_) | Primitive::Kernel => self.fresh(),
        }
    }

    pub fn fresh(&self) -> Plan {
        Plan::new(Memory::New, Layout::row_major(self.shape))
    }

    fn over(&self, input: usize) -> Plan {
        Plan::new(Memory::Donated(input), self.inputs[input].layout.clone())
    }

    pub fn copies_unless(&self, suits: impl Fn(&Operand<'_>) -> bool) -> Vec<(Shape, ValueType)> {
        self.inputs.iter().filter(|input| !suits(input)).map(Operand::copy).collect()
    }

    /// 1 if the output is narrower than f32, else 0.
    fn is_narrow(&self) -> usize {
        usize::from(self.values != Element::F32.into())
    }

    fn fills(&self, input: &Operand) -> bool {
        input.buffer_bytes <= bytes_of(self.shape, self.values).saturating_add(PAGE_BYTES)
    }

    /// `is_donatable` in `backend/common/utils.h`.
    fn can_reuse(&self, input: &Operand) -> bool {
        input.is_unshared && input.values.1 == self.values.1 && self.fills(input)
    }

    /// The layout that the output takes over, where one flat loop computes it. So a unary
    /// operation, or one with a scalar, keeps its input's strides (`backend/common/binary.h`).
    fn shared_layout(&self, keeps_any_strides: bool) -> Option<&Layout> {
        let mut arrays = self.inputs.iter().filter(|input| !input.is_scalar());
        let Some(first) = arrays.clone().next() else { return Some(&self.inputs[0].layout) };
        let is_shared = (keeps_any_strides && arrays.clone().count() == 1)
            || arrays.clone().all(Operand::is_row_major)
            || arrays.all(|it| it.layout.is_column_major(it.shape));
        (is_shared && first.layout.is_contiguous).then_some(&first.layout)
    }

    fn reusing(&self, layout: Option<&Layout>, can_reuse: impl Fn(&Operand) -> bool) -> Plan {
        let layout = layout.filter(|it| it.strides.len() == self.shape.len());
        let is_donated = |input: &Operand| {
            let suits = if layout.is_some() { !input.is_scalar() } else { input.is_row_major() };
            suits && input.shape == &self.shape[..] && can_reuse(input)
        };
        match (self.inputs.iter().position(is_donated), layout) {
            (Some(input), _) => self.over(input),
            (None, Some(layout)) => Plan::new(Memory::New, layout.clone()),
            (None, None) => self.fresh(),
        }
    }

    /// `backend/common/unary.h`, `binary.h` and `ternary.h`.
    fn elementwise(&self) -> Plan {
        self.reusing(self.shared_layout(self.inputs.len() < 3), |input| self.can_reuse(input))
    }

    /// `compiled_allocate_outputs` in `backend/common/compiled.cpp`.
    fn compiled(&self) -> Plan {
        let is_whole = |it: &Operand| it.shape.is_empty() || it.shape == &self.shape[..];
        let layout = self.shared_layout(true).filter(|_| self.inputs.iter().all(is_whole));
        self.reusing(layout, |input| input.is_unshared && input.values.1 == self.values.1)
    }

    /// A kernel that works in place, on a copy where the input's layout does not suit it
    /// (`backend/metal/normalization.cpp` and `softmax.cpp`).
    fn rowwise(&self, suits: bool, donates: bool) -> Plan {
        let layout = &self.inputs[0].layout;
        match (suits && layout.is_contiguous, donates) {
            (true, true) => self.over(0),
            (true, false) => Plan::new(Memory::New, layout.clone()),
            (false, _) => self.fresh().dispatching(2),
        }
    }

    /// Only a row-major input is donated. A partial rotation copies the input first
    /// (`backend/metal/rope.cpp`).
    fn rope(&self, input: &Operand, dimensions: usize) -> Plan {
        if input.is_row_major() && input.is_unshared {
            return self.over(0);
        }
        self.fresh().dispatching(1 + usize::from(self.shape.last() > Some(&dimensions)))
    }

    fn convolution(&self) -> Plan {
        match self.inputs {
            _ if self.device == Device::Metal => {
                self.fresh().with(self.copies_unless(|it| it.is_row_major()))
            }
            // It pads and unrolls the input in f32, to convolve by a matrix product.
            [input, Operand { shape: [_, taps, 1], .. }] => {
                let unrolled = [&self.shape[..], &[*taps]].concat();
                let output = vec![wide(self.shape); self.is_narrow()];
                self.fresh().with([wide(input.shape), wide(&unrolled)]).with(output)
            }
            _ => self.fresh(),
        }
    }

    /// `backend/metal/scaled_dot_product_attention.cpp`.
    fn attention(&self) -> Plan {
        let (&[batch, heads, queries, width], [q, k, ..]) = (&self.shape[..], self.inputs) else {
            return self.fresh();
        };
        let copies = self.copies_unless(|it| it.has_dense_rows());
        if queries > super::attention::MOST_DECODED {
            // It writes [B, L, H, D], so the transposition and reshape after it are views.
            let written = Layout::row_major(&[batch, queries, heads, width]);
            let layout = written.transposed(&[0, 2, 1, 3]).unwrap_or(written);
            return Plan::new(Memory::New, layout).with(copies);
        }
        let is_donated = q.is_unshared && q.is_row_major() && q.shape == &self.shape[..];
        let plan = if is_donated { self.over(0) } else { self.fresh() };
        let &[_, kv_heads, keys, _] = k.shape else { return plan };
        let blocks = super::attention::key_blocks(self.chip, heads / kv_heads, queries, keys);
        let partial = |blocks| ([batch, heads, queries, blocks, width].into(), self.values);
        plan.with(copies).with(blocks.map(partial))
    }
}

pub fn wide(shape: &[usize]) -> (Shape, ValueType) {
    (shape.into(), Element::F32.into())
}
