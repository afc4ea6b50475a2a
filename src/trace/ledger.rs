//! Every buffer of a run: what it is, and when it was made and freed.
//!
//! A dry run of our own engines writes it here. PyTorch's tracer writes the same `Book` as JSON.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::Deserialize;
use smallvec::SmallVec;

pub use crate::archive::trace::Purpose;
use crate::model::encoding::Dtype;

pub type Shape = SmallVec<[usize; 5]>;

/// What made a buffer, and what for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub name: &'static str,
    /// `file:line`, in an outside engine.
    pub site: Option<&'static str>,
    pub purpose: Purpose,
}

/// Any engine's type of values: its name, and the bytes of one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ValueType(pub &'static str, pub usize);

/// The types of values that our own engines use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    F32,
    F16,
    Bf16,
    U32,
    U8,
    Bool,
}

/// All buffers of one label, type and shape.
#[derive(Deserialize)]
pub struct Kind {
    pub name: Cow<'static, str>,
    pub site: Option<Cow<'static, str>>,
    pub purpose: Purpose,
    pub dtype: Cow<'static, str>,
    pub shape: Vec<u64>,
    pub bytes: u64,
}

#[derive(Default, Deserialize)]
pub struct Book {
    pub kinds: Vec<Kind>,
    /// Each buffer's index in `kinds`, and its layer. Its number is its own index plus one.
    pub buffers: Vec<(usize, Option<usize>)>,
    /// A buffer's number when it is made, and the negative of that when it is freed.
    pub events: Vec<i64>,
    /// The counts of events after which MLX's buffer cache is emptied.
    #[serde(default)]
    pub clears: Vec<usize>,
}

#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Writing>>);

#[derive(Default)]
struct Writing {
    book: Book,
    kind_indices: HashMap<(Label, ValueType, Shape), usize>,
    layer: Option<usize>,
}

/// Stands for one buffer, which is freed when this is dropped.
pub struct Entry {
    ledger: Ledger,
    number: i64,
}

impl Label {
    pub const WEIGHTS: Self = Self::new("weights", Purpose::Weights);
    pub const KEYS: Self = Self::new("cached keys", Purpose::KvCache);
    pub const VALUES: Self = Self::new("cached values", Purpose::KvCache);
    pub const STATE: Self = Self::new("scan state", Purpose::RecurrentState);
    pub const HISTORY: Self = Self::new("convolution history", Purpose::RecurrentState);
    pub const RESIDUAL: Self = Self::activations("residual stream");
    pub const NORMED: Self = Self::activations("normed input");
    pub const LAST_ROW: Self = Self::activations("last position");
    pub const CONVOLVED: Self = Self::activations("convolution output");
    pub const SCORES: Self = Self::activations("attention scores");
    pub const ATTENDED: Self = Self::activations("attention output");
    pub const GATE: Self = Self::activations("gate");
    pub const MLP_HIDDEN: Self = Self::activations("MLP activations");
    pub const MLP_OUTPUT: Self = Self::activations("MLP output");
    pub const EXPERT_ROWS: Self = Self::activations("experts' rows");
    pub const SCANNED: Self = Self::activations("scan output");
    pub const DECAY: Self = Self::scan("decay matrices");

    const fn new(name: &'static str, purpose: Purpose) -> Self {
        Self { name, site: None, purpose }
    }

    pub const fn activations(name: &'static str) -> Self {
        Self::new(name, Purpose::Activations)
    }

    pub const fn scan(name: &'static str) -> Self {
        Self::new(name, Purpose::ScanWorkspace)
    }
}

impl Element {
    pub fn bytes(self) -> usize {
        ValueType::from(self).1
    }

    pub fn float(self) -> Option<Dtype> {
        [Dtype::F32, Dtype::F16, Dtype::Bf16].into_iter().find(|&dtype| Self::from(dtype) == self)
    }
}

impl From<Dtype> for Element {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F32 => Self::F32,
            Dtype::F16 => Self::F16,
            Dtype::Bf16 => Self::Bf16,
        }
    }
}

impl From<Element> for ValueType {
    fn from(element: Element) -> Self {
        match element {
            Element::F32 => Self("f32", 4),
            Element::F16 => Self("f16", 2),
            Element::Bf16 => Self("bf16", 2),
            Element::U32 => Self("u32", 4),
            Element::U8 => Self("u8", 1),
            Element::Bool => Self("bool", 1),
        }
    }
}

/// A size that no machine has stops at the largest `u64`.
pub fn bytes_of(shape: &[usize], values: impl Into<ValueType>) -> u64 {
    shape.iter().fold(values.into().1 as u64, |bytes, &size| bytes.saturating_mul(size as u64))
}

impl Ledger {
    fn writing(&self) -> MutexGuard<'_, Writing> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The layer of the buffers that follow.
    pub fn enter_layer(&self, layer: Option<usize>) {
        self.writing().layer = layer;
    }

    pub fn record(&self, label: Label, shape: &[usize], values: impl Into<ValueType>) -> Entry {
        let values = values.into();
        self.record_bytes(label, shape, values, bytes_of(shape, values))
    }

    /// For an allocator that rounds sizes up.
    pub fn record_bytes(
        &self,
        label: Label,
        shape: &[usize],
        values: ValueType,
        bytes: u64,
    ) -> Entry {
        let Writing { book, kind_indices, layer } = &mut *self.writing();
        let kind = kind_indices.entry((label, values, shape.into())).or_insert_with(|| {
            book.kinds.push(Kind {
                name: label.name.into(),
                site: label.site.map(Into::into),
                purpose: label.purpose,
                dtype: values.0.into(),
                shape: shape.iter().map(|&size| size as u64).collect(),
                bytes,
            });
            book.kinds.len() - 1
        });
        book.buffers.push((*kind, *layer));
        let number = book.buffers.len() as i64;
        book.events.push(number);
        Entry { ledger: self.clone(), number }
    }

    pub fn clear_the_buffer_cache(&self) {
        let book = &mut self.writing().book;
        book.clears.push(book.events.len());
    }

    /// What the engine has made to hold the weights.
    pub fn weights_bytes(&self) -> u64 {
        let book = &self.writing().book;
        let kinds = book.buffers.iter().map(|(kind, _)| &book.kinds[*kind]);
        kinds.filter(|kind| kind.purpose == Purpose::Weights).map(|kind| kind.bytes).sum()
    }

    pub fn close(&self) -> Book {
        std::mem::take(&mut *self.writing()).book
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.ledger.writing().book.events.push(-self.number);
    }
}
