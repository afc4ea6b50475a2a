//! The header of one GGUF file: its settings, and its tensors' names, shapes and places.
//!
//! The crates that read GGUF refuse a type of tensor that is newer than they are, and hold the whole
//! vocabulary. This takes a tensor's size from its place, and passes over the tokenizer.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};

use crate::util::limits;

pub const MAGIC: &[u8] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;
/// The numbers of the types of settings.
const U32: u32 = 4;
const TEXT: u32 = 8;
const ARRAY: u32 = 9;
/// No model has more settings, or more tensors in a file.
const MOST_ENTRIES: u64 = 1 << 18;

pub struct Header {
    /// Each one's type and value, as they are stored. The tokenizer's are left out.
    settings: BTreeMap<String, Vec<u8>>,
    /// In the order of their places.
    pub tensors: Vec<Tensor>,
    /// The tensors' entries, as they are stored.
    table: Vec<u8>,
    pub vocabulary: Option<u64>,
    pub tokenizer_bytes: u64,
    /// Of the weights that follow it.
    pub data_bytes: u64,
    /// All of it, as it is in the file.
    pub stored: Vec<u8>,
}

pub struct Tensor {
    pub name: String,
    /// From the innermost dimension on, which is a matrix's columns.
    pub shape: Vec<u64>,
    offset: u64,
    pub bytes: u64,
}

/// Reads within the file, and keeps what it has read.
struct Reader<R> {
    source: R,
    read: Vec<u8>,
    file_bytes: u64,
}

impl<R: Read> Reader<R> {
    fn expect(&self, bytes: u64) -> Result<()> {
        let end = bytes.saturating_add(self.read.len() as u64);
        ensure!(end <= self.file_bytes, "its header is cut off or damaged");
        ensure!(end <= limits::HEADER_BYTES, "its header is damaged, or past the limit of 100 MB");
        Ok(())
    }

    fn bytes(&mut self, count: u64) -> Result<&[u8]> {
        self.expect(count)?;
        let start = self.read.len();
        self.read.resize(start + count as usize, 0);
        self.source.read_exact(&mut self.read[start..])?;
        Ok(&self.read[start..])
    }

    fn number(&mut self, width: u64) -> Result<u64> {
        self.bytes(width).map(little_endian)
    }

    fn text(&mut self) -> Result<&[u8]> {
        let length = self.number(8)?;
        self.bytes(length)
    }

    /// Returns the length of an array.
    fn value(&mut self) -> Result<u64> {
        let (mut kind, mut count) = (self.number(4)? as u32, 1);
        if kind == ARRAY {
            (kind, count) = (self.number(4)? as u32, self.number(8)?);
        }
        let least_bytes = count.saturating_mul(match kind {
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            TEXT | 10..=12 => 8,
            _ => bail!("its header is damaged: a setting has the unknown type {kind}"),
        });
        self.expect(least_bytes)?;
        match kind {
            TEXT => (0..count).try_for_each(|_| self.text().map(drop))?,
            _ => drop(self.bytes(least_bytes)?),
        }
        Ok(count)
    }

    fn tensor(&mut self) -> Result<Tensor> {
        let name = String::from_utf8_lossy(self.text()?).into_owned();
        let dimensions = self.number(4)?;
        ensure!(dimensions <= 4, "its header is damaged: a tensor has {dimensions} dimensions");
        let shape: Vec<_> = (0..dimensions).map(|_| self.number(8)).collect::<Result<_>>()?;
        let values = shape.iter().fold(1u128, |all, &size| all.saturating_mul(size.into()));
        ensure!(values <= limits::PARAMETERS, "its header is damaged: a tensor is {shape:?}");
        let _type = self.number(4)?;
        Ok(Tensor { name, shape, offset: self.number(8)?, bytes: 0 })
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn stored_text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Tensor {
    pub fn values(&self) -> u64 {
        self.shape.iter().product()
    }
}

impl Header {
    /// From the start of a file of `file_bytes`.
    pub fn read(source: impl Read, file_bytes: u64) -> Result<Self> {
        let mut reader = Reader { source, read: Vec::new(), file_bytes };
        ensure!(reader.bytes(4)? == MAGIC, "it is not a GGUF file");
        let version = reader.number(4)?;
        ensure!((2..=3).contains(&version), "it is GGUF of version {version}, and not 2 or 3");
        let (tensor_count, setting_count) = (reader.number(8)?, reader.number(8)?);
        ensure!(
            tensor_count.max(setting_count) <= MOST_ENTRIES,
            "its header is damaged: it claims {tensor_count} tensors and {setting_count} settings"
        );
        let (mut settings, mut vocabulary, mut tokenizer_bytes) = (BTreeMap::new(), None, 0);
        for _ in 0..setting_count {
            let key = String::from_utf8_lossy(reader.text()?).into_owned();
            let (start, count) = (reader.read.len(), reader.value()?);
            vocabulary = vocabulary.or((key == "tokenizer.ggml.tokens").then_some(count));
            if key.starts_with("tokenizer.") {
                tokenizer_bytes += (reader.read.len() - start) as u64;
            } else {
                settings.insert(key, reader.read[start..].to_vec());
            }
        }
        let start = reader.read.len();
        let tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<_>>()?;
        let table = reader.read[start..].to_vec();
        let mut header = Self {
            settings,
            tensors,
            table,
            vocabulary,
            tokenizer_bytes,
            data_bytes: 0,
            stored: reader.read,
        };
        header.data_bytes = file_bytes.saturating_sub(header.aligned(header.stored.len()));
        header.tensors.sort_by_key(|tensor| tensor.offset);
        let mut end = header.data_bytes;
        for tensor in header.tensors.iter_mut().rev() {
            tensor.bytes = end.checked_sub(tensor.offset).context("it is cut off")?;
            end = tensor.offset;
        }
        Ok(header)
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        let (kind, value) = self.settings.get(key)?.split_at(4);
        matches!(little_endian(kind), 0..=5 | 10 | 11).then(|| little_endian(value))
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        let value = self.settings.get(key)?.strip_prefix(&TEXT.to_le_bytes())?;
        str::from_utf8(&value[8..]).ok()
    }

    fn aligned(&self, bytes: usize) -> u64 {
        let alignment = self.number("general.alignment").filter(|it| (1..1 << 32).contains(it));
        (bytes as u64).next_multiple_of(alignment.unwrap_or(DEFAULT_ALIGNMENT))
    }

    /// The stored header, up to where the weights begin.
    pub fn padded(&self) -> Vec<u8> {
        let mut bytes = self.stored.clone();
        bytes.resize(self.aligned(bytes.len()) as usize, 0);
        bytes
    }

    /// The header of the same model with no tokenizer, which takes most of a dry run's time to load.
    pub fn without_tokenizer(&self) -> Vec<u8> {
        let mut settings = self.settings.clone();
        if let (Some(family), Some(tokens)) = (self.text("general.architecture"), self.vocabulary) {
            let size = [U32, tokens as u32].map(u32::to_le_bytes).concat();
            settings.insert(format!("{family}.vocab_size"), size);
        }
        let none = [&TEXT.to_le_bytes()[..], &stored_text("none")].concat();
        settings.insert("tokenizer.ggml.model".into(), none);
        let counts = [self.tensors.len(), settings.len()].map(|it| (it as u64).to_le_bytes());
        let mut bytes = [MAGIC, &3u32.to_le_bytes(), &counts.concat()].concat();
        for (key, value) in settings {
            bytes.extend([stored_text(&key), value].concat());
        }
        bytes.extend(&self.table);
        bytes.resize(self.aligned(bytes.len()) as usize, 0);
        bytes
    }
}
