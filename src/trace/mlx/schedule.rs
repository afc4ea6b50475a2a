//! The order in which MLX evaluates a graph (`eval_impl` in `transforms.cpp`).

use std::collections::VecDeque;
use std::rc::Rc;

use super::{Node, of_intermediates};

/// The default of `MLX_BFS_MAX_WIDTH`.
const SEARCH_WIDTH: usize = 20;

/// What `root` needs, last first. MLX searches from the outputs, breadth first up to a width.
pub fn last_first(root: &Rc<Node>) -> Vec<Rc<Node>> {
    count_uses(root);
    let (mut order, mut postponed) = (Vec::new(), Vec::new());
    let mut queue = VecDeque::from([root.clone()]);
    while let Some((user, start)) = queue.pop_front().map(|it| (it, 0)).or_else(|| postponed.pop())
    {
        let Some(operation) = user.operation() else { continue };
        for (place, input) in operation.inputs.iter().enumerate().skip(start) {
            let Some(maker) = input.operation() else { continue };
            if queue.len() >= SEARCH_WIDTH {
                postponed.push((user, place));
                break;
            }
            if maker.waiting_uses.replace(maker.waiting_uses.get() - 1) == 1 {
                queue.push_back(input.clone());
                order.push(input.clone());
            }
        }
    }
    order
}

/// Also labels each array that has no label after one that uses it.
fn count_uses(root: &Rc<Node>) {
    let mut unvisited = vec![root.clone()];
    while let Some(user) = unvisited.pop() {
        let Some(operation) = user.operation() else { continue };
        for (place, input) in operation.inputs.iter().enumerate() {
            let Some(maker) = input.operation() else { continue };
            if input.label.get().is_none() {
                let continues = place == 0 && operation.primitive.continues_its_input();
                let label = user.label.get();
                input.label.set(if continues { label } else { label.map(of_intermediates) });
                input.layer.set(user.layer.get());
            }
            if maker.waiting_uses.replace(maker.waiting_uses.get() + 1) == 0 {
                unvisited.push(input.clone());
            }
        }
    }
}
