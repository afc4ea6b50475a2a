//! The kernels that `mx.compile` makes of elementwise operations (`compile_fuse` in `compile.cpp`).

use super::exported::Operation;
use super::primitive::Primitive;

/// `max_compile_depth`. An operation this far from a kernel's output starts another kernel.
const MOST_DEPTH: usize = 11;

/// The call of a compiled function that an operation is part of.
#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
pub struct CompiledCall {
    pub number: usize,
    pub is_shapeless: bool,
}

/// Replaces each fused group by one operation. `used_outside` lists the arrays that must exist.
pub fn fuse(operations: Vec<Operation>, arrays: usize, used_outside: &[usize]) -> Vec<Operation> {
    let mut fuser = Fuser {
        operations: &operations,
        maker: vec![None; arrays],
        users: vec![Vec::new(); arrays],
    };
    used_outside.iter().for_each(|&array| fuser.users[array].push(usize::MAX));
    for (index, operation) in operations.iter().enumerate() {
        operation.outputs.iter().for_each(|&array| fuser.maker[array] = Some(index));
        operation.inputs.iter().for_each(|&array| fuser.users[array].push(index));
    }
    let (mut is_absorbed, mut fused) = (vec![false; operations.len()], Vec::new());
    for (index, operation) in operations.iter().enumerate().rev() {
        if is_absorbed[index] {
            continue;
        }
        let mut group = Vec::new();
        if operation.primitive == Primitive::Elementwise && operation.compiled_call.is_some() {
            fuser.gather(index, 0, &mut group);
        }
        let mut operation = operation.clone();
        if group.len() > 1 {
            operation.primitive = Primitive::Compiled;
            operation.inputs.clear();
            fuser.collect_inputs(index, &group, &mut operation.inputs);
            // A broadcast that others use too is fused, and also stays for them.
            for &member in group.iter().filter(|&&it| fuser.is_used_only_by(it, &group)) {
                is_absorbed[member] = true;
            }
        }
        fused.push(operation);
    }
    fused.reverse();
    fused
}

struct Fuser<'a> {
    operations: &'a [Operation],
    /// For each array: the operation that makes it, and those that use it.
    maker: Vec<Option<usize>>,
    users: Vec<Vec<usize>>,
}

impl Fuser<'_> {
    fn is_used_only_by(&self, index: usize, group: &[usize]) -> bool {
        self.users[self.operations[index].outputs[0]].iter().all(|user| group.contains(user))
    }

    fn gather(&self, index: usize, depth: usize, group: &mut Vec<usize>) {
        let operation = &self.operations[index];
        group.push(index);
        // Without shapes, MLX puts a broadcast before every operand of an operation that has several.
        let broadcasts_all =
            operation.inputs.len() > 1 && operation.compiled_call.is_some_and(|it| it.is_shapeless);
        for next in operation.inputs.iter().filter_map(|&input| self.maker[input]) {
            let Operation { primitive, compiled_call, .. } = &self.operations[next];
            let is_broadcast = *primitive == Primitive::Broadcast;
            let depth = depth + 1 + usize::from(broadcasts_all && !is_broadcast);
            let can_join = is_broadcast
                || (*primitive == Primitive::Elementwise && self.is_used_only_by(next, group));
            if can_join
                && depth < MOST_DEPTH
                && *compiled_call == operation.compiled_call
                && !group.contains(&next)
            {
                self.gather(next, depth, group);
            }
        }
    }

    fn collect_inputs(&self, index: usize, group: &[usize], inputs: &mut Vec<usize>) {
        for &input in &self.operations[index].inputs {
            match self.maker[input].filter(|it| group.contains(it)) {
                Some(member) => self.collect_inputs(member, group, inputs),
                None if inputs.contains(&input) => {}
                None => inputs.push(input),
            }
        }
    }
}
