//! Writing a small GGUF of f32 tensors.

use super::header::MAGIC;

const VERSION: u32 = 3;
const ALIGNMENT: usize = 32;
const LIST: u32 = 9;

/// A value of a setting.
pub trait Setting {
    /// The number of its type.
    const TYPE: u32;

    fn bytes(&self) -> Vec<u8>;
}

macro_rules! setting {
    ($type:ty, $number:expr, $it:ident => $bytes:expr) => {
        impl Setting for $type {
            const TYPE: u32 = $number;

            fn bytes(&self) -> Vec<u8> {
                let $it = self;
                $bytes.into()
            }
        }
    };
}

setting!(usize, 4, it => (*it as u32).to_le_bytes());
setting!(i32, 5, it => it.to_le_bytes());
setting!(f32, 6, it => it.to_le_bytes());
setting!(bool, 7, it => [u8::from(*it)]);
setting!(String, 8, it => [&long(it.len()), it.as_bytes()].concat());

impl<T: Setting> Setting for Vec<T> {
    const TYPE: u32 = LIST;

    fn bytes(&self) -> Vec<u8> {
        T::TYPE
            .to_le_bytes()
            .into_iter()
            .chain(long(self.len()))
            .chain(self.iter().flat_map(T::bytes))
            .collect()
    }
}

fn long(number: usize) -> [u8; 8] {
    (number as u64).to_le_bytes()
}

#[derive(Default)]
pub struct Writer {
    settings: std::collections::BTreeMap<String, Vec<u8>>,
    table: Vec<Vec<u8>>,
    data: Vec<u8>,
}

impl Writer {
    pub fn set<T: Setting>(&mut self, key: &str, value: T) {
        self.settings.insert(key.into(), [T::TYPE.to_le_bytes().into(), value.bytes()].concat());
    }

    /// The `shape` has the slowest dimension first.
    pub fn add(&mut self, name: String, shape: &[usize], values: &[f32]) {
        let mut entry = [Setting::bytes(&name), shape.len().bytes()].concat();
        entry.extend(shape.iter().rev().flat_map(|&it| long(it)));
        // The type f32 is 0.
        entry.extend([0; 4].into_iter().chain(long(self.data.len())));
        self.table.push(entry);
        self.data.extend(values.iter().flat_map(|it| it.to_le_bytes()));
        self.data.resize(self.data.len().next_multiple_of(ALIGNMENT), 0);
    }

    pub fn finish(self) -> Vec<u8> {
        let mut bytes =
            [MAGIC, &VERSION.to_le_bytes(), &long(self.table.len()), &long(self.settings.len())]
                .concat();
        for (key, value) in &self.settings {
            bytes.extend([Setting::bytes(key), value.clone()].concat());
        }
        bytes.extend(self.table.concat());
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        [bytes, self.data].concat()
    }
}
