//! MLX's lazy graph, its scheduler and its allocator, played on shapes.
//!
//! MLX allocates as it hands operations to the device, and frees an operation's inputs only when
//! the device has finished its batch. Our own `mlx` engine builds this graph directly, and
//! mlx-lm's comes from `exported`.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use smallvec::SmallVec;

use super::ledger::{Entry, Label, Ledger, Purpose, Shape, ValueType, bytes_of};
use super::machine::Chip;
use super::primitive::{Operand, Primitive};
use super::{Device, strides};

/// The scheduler's limits: the width of its search, and the batches that the device may owe.
const SEARCH_WIDTH: usize = 20;
const BATCHES_IN_FLIGHT: usize = 10;
/// The operations after which a batch ends. On Metal that depends on the chip.
const CPU_BATCH: usize = 5;

pub struct Graph {
    pub ledger: Ledger,
    device: Device,
    chip: Chip,
    buffers_made: Cell<usize>,
}

pub type Inputs = SmallVec<[Rc<Node>; 3]>;
type Buffers = SmallVec<[Rc<Buffer>; 1]>;

pub struct Node {
    pub graph: Rc<Graph>,
    pub shape: Shape,
    values: ValueType,
    /// A node without one takes that of a node that needs it.
    pub label: Cell<Option<Label>>,
    /// In an exported graph. Our own engine tells the ledger which layer it evaluates.
    pub layer: Cell<Option<usize>>,
    /// Taken when the node is evaluated.
    pending: RefCell<Option<(Primitive, Inputs)>>,
    /// While it is being scheduled: the uses of it that have no place in the order yet.
    waiting_uses: Cell<usize>,
    storage: RefCell<Storage>,
}

/// A step of a fused kernel holds all its inputs' buffers, and any other array one.
#[derive(Default)]
struct Storage {
    buffers: Buffers,
    strides: Shape,
}

struct Buffer {
    number: usize,
    bytes: u64,
    /// `None` for an outside engine's weight or constant, which no ledger lists.
    entry: Option<Entry>,
}

/// The operations that the device has not finished, as the buffers that they keep alive.
#[derive(Default)]
struct Batches {
    in_flight: VecDeque<Vec<Rc<Buffer>>>,
    open: Vec<Rc<Buffer>>,
    operations: usize,
    /// The number of each buffer that the open batch touches, and its elements.
    elements: Vec<(usize, usize)>,
}

impl Graph {
    pub fn new(ledger: Ledger, device: Device, chip: Chip) -> Rc<Self> {
        Rc::new(Self { ledger, device, chip, buffers_made: Cell::default() })
    }

    /// An array that holds its values from the start.
    pub fn filled(
        self: &Rc<Self>,
        label: Label,
        shape: &[usize],
        values: impl Into<ValueType>,
    ) -> Rc<Node> {
        let values = values.into();
        self.holding(Some(self.ledger.record(label, shape, values)), shape, values)
    }

    /// The same, for one that is counted elsewhere.
    pub fn unlisted(self: &Rc<Self>, shape: &[usize], values: ValueType) -> Rc<Node> {
        self.holding(None, shape, values)
    }

    fn holding(
        self: &Rc<Self>,
        entry: Option<Entry>,
        shape: &[usize],
        values: ValueType,
    ) -> Rc<Node> {
        let node = self.lazy(Primitive::Kernel, Inputs::new(), shape.into(), values);
        node.pending.take();
        node.hold(entry);
        node
    }

    fn buffer(&self, bytes: u64, entry: Option<Entry>) -> Rc<Buffer> {
        let number = self.buffers_made.replace(self.buffers_made.get() + 1);
        Rc::new(Buffer { number, bytes, entry })
    }

    pub fn lazy(
        self: &Rc<Self>,
        primitive: Primitive,
        inputs: Inputs,
        shape: Shape,
        values: ValueType,
    ) -> Rc<Node> {
        Rc::new(Node {
            graph: self.clone(),
            shape,
            values,
            label: Cell::default(),
            layer: Cell::default(),
            pending: RefCell::new(Some((primitive, inputs))),
            waiting_uses: Cell::default(),
            storage: RefCell::default(),
        })
    }

    pub fn evaluate(self: &Rc<Self>, outputs: Inputs) {
        let root = self.lazy(Primitive::Alias, outputs, Shape::new(), ValueType("", 0));
        root.label.set(Some(Label::activations("intermediate")));
        let mut batches = Batches::default();
        for node in schedule(&root).into_iter().rev() {
            let is_kernel = self.run(&node, &mut batches);
            batches.count(self, is_kernel);
        }
    }

    /// Gives the node its memory. Returns whether that took a kernel, or `None` inside a fused one.
    fn run(&self, node: &Node, batches: &mut Batches) -> Option<bool> {
        let (primitive, inputs) = node.pending.take()?;
        let buffers_of = |input: &Rc<Node>| input.storage.borrow().buffers.clone();
        if primitive == Primitive::Fused {
            let mut buffers: Buffers = inputs.iter().flat_map(buffers_of).collect();
            buffers.sort_by_key(|buffer| buffer.number);
            buffers.dedup_by_key(|buffer| buffer.number);
            node.storage.replace(Storage { buffers, strides: strides::row_major(&node.shape) });
            return None;
        }
        let scratch = {
            let storages: SmallVec<[_; 3]> =
                inputs.iter().map(|input| input.storage.borrow()).collect();
            let operands: SmallVec<[_; 3]> = inputs
                .iter()
                .zip(&storages)
                .map(|(input, storage)| input.operand(storage))
                .collect();
            if let Some(strides) =
                operands.first().and_then(|first| primitive.view(first, &node.shape))
            {
                node.storage.replace(Storage { buffers: buffers_of(&inputs[0]), strides });
                return Some(false);
            }
            primitive.scratch(self.device, self.chip, &operands, &node.shape, node.values)
        };
        let label = node.label.get()?;
        if label.site.is_some() {
            self.ledger.enter_layer(node.layer.get());
        }
        for (shape, values) in scratch {
            let entry = Some(self.ledger.record(of_intermediates(label), &shape, values));
            batches.open.push(self.buffer(bytes_of(&shape, values), entry));
        }
        // A buffer that is written over goes on under the output's name.
        let bytes = bytes_of(&node.shape, node.values);
        for input in inputs.iter().take(primitive.overwritable_inputs(self.device)) {
            let uses = inputs.iter().filter(|other| Rc::ptr_eq(other, input)).count();
            if Rc::strong_count(input) == uses && input.give_up_a_buffer_of(bytes) {
                break;
            }
        }
        node.hold(Some(self.ledger.record(label, &node.shape, node.values)));
        batches.open.extend(inputs.iter().flat_map(buffers_of));
        if self.device == Device::Metal {
            inputs.iter().map(Rc::as_ref).chain([node]).for_each(|array| batches.touch(array));
        }
        Some(true)
    }
}

impl Node {
    /// Marks it as part of a cache, and with it the array whose memory it will show.
    pub fn keep_as(&self, purpose: Purpose) {
        self.label.set(self.label.get().map(|label| Label { purpose, ..label }));
        if let Some((primitive, inputs)) = &*self.pending.borrow()
            && primitive.continues_its_input()
        {
            inputs.iter().take(1).for_each(|input| input.keep_as(purpose));
        }
    }

    fn hold(&self, entry: Option<Entry>) {
        let buffer = self.graph.buffer(bytes_of(&self.shape, self.values), entry);
        self.storage.replace(Storage {
            buffers: [buffer].into(),
            strides: strides::row_major(&self.shape),
        });
    }

    fn operand<'a>(&'a self, storage: &'a Storage) -> Operand<'a> {
        let bytes = bytes_of(&self.shape, self.values);
        Operand {
            shape: &self.shape,
            strides: &storage.strides,
            values: self.values,
            fills_its_buffer: storage.buffers.iter().all(|buffer| buffer.bytes == bytes),
        }
    }

    /// Frees one of its buffers that has this size and no other holder, if it has one.
    fn give_up_a_buffer_of(&self, bytes: u64) -> bool {
        let buffers = &mut self.storage.borrow_mut().buffers;
        let is_free_to_take =
            |it: &Rc<Buffer>| it.bytes == bytes && it.entry.is_some() && Rc::strong_count(it) == 1;
        buffers.iter().position(is_free_to_take).map(|index| buffers.remove(index)).is_some()
    }

    /// Its inputs that are still to be evaluated, each with its place among all.
    fn pending_inputs(&self) -> SmallVec<[(usize, Rc<Node>); 3]> {
        let pending = self.pending.borrow();
        let inputs = pending.iter().flat_map(|(_, inputs)| inputs.iter().cloned().enumerate());
        inputs.filter(|(_, input)| input.pending.borrow().is_some()).collect()
    }
}

/// What `root` needs, last first. MLX searches from the outputs, breadth first up to a width.
fn schedule(root: &Rc<Node>) -> Vec<Rc<Node>> {
    let mut unvisited = vec![root.clone()];
    while let Some(user) = unvisited.pop() {
        let continues =
            user.pending.borrow().as_ref().is_some_and(|(it, _)| it.continues_its_input());
        for (place, input) in user.pending_inputs() {
            if input.label.get().is_none() {
                let label = user.label.get();
                input.label.set(if continues && place == 0 {
                    label
                } else {
                    label.map(of_intermediates)
                });
                input.layer.set(user.layer.get());
            }
            if input.waiting_uses.replace(input.waiting_uses.get() + 1) == 0 {
                unvisited.push(input);
            }
        }
    }
    let (mut order, mut queue, mut postponed) =
        (Vec::new(), VecDeque::from([root.clone()]), Vec::new());
    while let Some((user, start)) = queue.pop_front().map(|it| (it, 0)).or_else(|| postponed.pop())
    {
        for (place, input) in user.pending_inputs().into_iter().filter(|(place, _)| *place >= start)
        {
            if queue.len() >= SEARCH_WIDTH {
                postponed.push((user, place));
                break;
            }
            if input.waiting_uses.replace(input.waiting_uses.get() - 1) == 1 {
                queue.push_back(input.clone());
                order.push(input);
            }
        }
    }
    order
}

/// What leads up to a cache or a state is not itself one.
fn of_intermediates(label: Label) -> Label {
    match (label.purpose, label.site) {
        (Purpose::KvCache, None) => Label::activations("new keys and values"),
        (Purpose::RecurrentState, None) => Label::scan("state update"),
        (_, None) => label,
        (_, Some(_)) => Label { purpose: Purpose::Activations, ..label },
    }
}

impl Batches {
    fn touch(&mut self, array: &Node) {
        let Storage { buffers, strides } = &*array.storage.borrow();
        let Some(buffer) = buffers.first().map(|buffer| buffer.number) else { return };
        let stored = array.shape.iter().zip(strides).filter(|(_, stride)| **stride > 0);
        self.elements.retain(|(other, _)| *other != buffer);
        self.elements.push((buffer, stored.fold(1, |all, (size, _)| size.saturating_mul(all))));
    }

    /// Ends the open batch if this operation fills it. On the CPU, a view counts as one too.
    fn count(&mut self, &Graph { device, chip, .. }: &Graph, is_kernel: Option<bool>) {
        let Some(is_kernel) = is_kernel else { return };
        self.operations += usize::from(is_kernel || device == Device::Cpu);
        let elements = self.elements.iter().fold(0, |all, (_, count)| count.saturating_add(all));
        let is_full = match device {
            Device::Metal => self.operations.max(elements >> 20) > chip.command_buffer_size(),
            _ => self.operations >= CPU_BATCH,
        };
        if is_full {
            self.in_flight.push_back(std::mem::take(&mut self.open));
            if self.in_flight.len() > BATCHES_IN_FLIGHT {
                self.in_flight.pop_front();
            }
            (self.operations, self.elements) = (0, Vec::new());
        }
    }
}
