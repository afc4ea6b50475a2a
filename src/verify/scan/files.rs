//! A scan's cases and results as safetensors files, which a program in any language can read.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::Scan;
use super::cases::Case;
use super::reference::{Inputs, Sizes, Solution, sigmoid};
use crate::model::encoding::Dtype;

/// A name, a shape and the values.
type Tensor = (&'static str, Vec<usize>, Vec<f32>);

pub fn file_name(case: &Case) -> String {
    format!("{}.safetensors", case.stem())
}

/// The shapes of `y` and `state`.
fn result_shapes(inputs: &Inputs) -> [Vec<usize>; 2] {
    let (Sizes { heads, key_size, value_size, .. }, batch) = (inputs.sizes, inputs.lengths.len());
    let head =
        if inputs.scan == Scan::Ssd { [value_size, key_size] } else { [key_size, value_size] };
    [vec![batch, inputs.tokens, heads, value_size], vec![batch, heads, head[0], head[1]]]
}

/// Turns SSD's states between our layout and the files'. Each has `rows` before it is turned.
fn turned<T: Copy>(inputs: &Inputs, states: &[T], rows: usize) -> Vec<T> {
    if inputs.scan != Scan::Ssd {
        return states.into();
    }
    let size = inputs.sizes.head_state();
    let turn = |state: &[T]| {
        (0..size).map(|at| state[at % rows * (size / rows) + at / rows]).collect::<Vec<_>>()
    };
    states.chunks(size).flat_map(turn).collect()
}

fn input_tensors(inputs: &Inputs) -> Vec<Tensor> {
    let Sizes { heads, groups, key_size, value_size } = inputs.sizes;
    let ([_, state_shape], batch) = (result_shapes(inputs), inputs.lengths.len());
    let of_tokens = |inner: &[usize]| [&[batch, inputs.tokens], inner].concat();
    let part = |name, first: usize, count: usize, size: usize| {
        let tokens = inputs.channels.chunks(inputs.sizes.channels());
        let values = tokens.flat_map(|it| &it[first..][..count * size]);
        (name, of_tokens(&[count, size]), values.copied().collect())
    };
    let [queries, keys, values] = inputs.offsets();
    let [query, key, value] =
        if inputs.scan == Scan::Ssd { ["c", "b", "x"] } else { ["q", "k", "v"] };
    let mut tensors = vec![
        part(query, queries, groups, key_size),
        part(key, keys, groups, key_size),
        part(value, values, heads, value_size),
        ("state", state_shape, turned(inputs, &inputs.state, key_size)),
    ];
    if inputs.scan == Scan::Ssd {
        tensors.extend([
            ("dt", of_tokens(&[heads]), inputs.dt.clone()),
            ("dt_bias", vec![heads], inputs.dt_bias.clone()),
            ("a_log", vec![heads], inputs.a_log.clone()),
            ("d", vec![heads], inputs.d_or_beta.clone()),
            ("dt_limit", vec![2], vec![inputs.dt_limit.0, inputs.dt_limit.1]),
        ]);
    } else {
        let log_decay =
            |at: usize| inputs.token(at / heads, at % heads, inputs.reading(at % heads)).log_decay;
        let g = (0..inputs.d_or_beta.len()).flat_map(log_decay).map(|it| it as f32);
        let g_shape = &[heads, key_size][..if inputs.scan == Scan::Kda { 2 } else { 1 }];
        tensors.extend([
            ("g", of_tokens(g_shape), g.collect()),
            (
                "beta",
                of_tokens(&[heads]),
                inputs.d_or_beta.iter().map(|&it| sigmoid(it) as f32).collect(),
            ),
        ]);
    }
    tensors
}

fn write(folder: &Path, case: &Case, tensors: &[Tensor], lengths: Option<&[i32]>) -> Result<()> {
    let mut views = Vec::new();
    for (name, shape, values) in tensors {
        let bytes = bytemuck::cast_slice(values);
        views.push((*name, TensorView::new(safetensors::Dtype::F32, shape.clone(), bytes)?));
    }
    if let Some(lengths) = lengths {
        let bytes = bytemuck::cast_slice(lengths);
        views.push((
            "lengths",
            TensorView::new(safetensors::Dtype::I32, vec![lengths.len()], bytes)?,
        ));
    }
    let limit = [("limit".to_owned(), format!("{:.2e}", case.limit_in_its_type()))];
    let (path, bytes) =
        (folder.join(file_name(case)), safetensors::serialize(views, Some(limit.into()))?);
    fs::create_dir_all(folder)
        .and_then(|()| fs::write(&path, bytes))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_inputs(folder: &Path, case: &Case) -> Result<()> {
    let lengths: Vec<_> = case.inputs.lengths.iter().map(|&it| it as i32).collect();
    write(folder, case, &input_tensors(&case.inputs), Some(&lengths))
}

/// Writes the `cases` and the `expected` results, in those two folders of `folder`.
pub fn export(folder: &Path, case: &Case) -> Result<()> {
    let (inputs, truth) = (&case.inputs, &case.truth);
    let narrow = |values: &[f64]| values.iter().map(|&it| it as f32).collect();
    let ([y, state], turned) =
        (result_shapes(inputs), turned(inputs, &truth.state, inputs.sizes.key_size));
    write_inputs(&folder.join("cases"), case)?;
    write(
        &folder.join("expected"),
        case,
        &[("y", y, narrow(&truth.y)), ("state", state, narrow(&turned))],
        None,
    )
}

/// What a program wrote, without its outputs at the padding.
pub fn read_result(folder: &Path, case: &Case) -> Result<Solution> {
    let (inputs, name) = (&case.inputs, file_name(case));
    let bytes = fs::read(folder.join(&name))
        .ok()
        .with_context(|| format!("{name} is missing from the results"))?;
    let file = SafeTensors::deserialize(&bytes)
        .with_context(|| format!("{name} is not a safetensors file"))?;
    let read = |key: &str, shape: Vec<usize>| -> Result<Vec<f64>> {
        let tensor = file.tensor(key).ok().with_context(|| format!("{name} has no `{key}`"))?;
        ensure!(
            tensor.shape() == shape,
            "`{key}` in {name} has the shape {:?}, and not {shape:?}",
            tensor.shape()
        );
        let dtype = [Dtype::F32, Dtype::F16, Dtype::Bf16]
            .into_iter()
            .find(|it| it.stored_as() == tensor.dtype());
        Ok(match dtype {
            Some(dtype) => dtype.decode(tensor.data()).into_iter().map(f64::from).collect(),
            None if tensor.dtype() == safetensors::Dtype::F64 => {
                bytemuck::pod_collect_to_vec(tensor.data())
            }
            None => bail!("`{key}` in {name} is of {}, and not of floats", tensor.dtype()),
        })
    };
    let [y_shape, state_shape] = result_shapes(inputs);
    let mut y = read("y", y_shape)?;
    for (row, length) in y.chunks_mut(inputs.tokens * inputs.sizes.inner()).zip(&inputs.lengths) {
        row[length * inputs.sizes.inner()..].fill(0.0);
    }
    Ok(Solution { y, state: turned(inputs, &read("state", state_shape)?, inputs.sizes.value_size) })
}
