//! What an engine computes on.

use serde::{Deserialize, Serialize};

/// The kind of device whose memory holds an engine's buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    #[default]
    #[serde(alias = "CPU")]
    Cpu,
    #[serde(alias = "Metal")]
    Metal,
    #[serde(alias = "CUDA")]
    Cuda,
}

/// A device as an engine describes it, such as `CPU, 2 threads`. Only the text is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct DeviceName {
    pub kind: Device,
    text: String,
}

impl Device {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "CPU",
            Self::Metal => "Metal",
            Self::Cuda => "CUDA",
        }
    }
}

impl From<String> for DeviceName {
    fn from(text: String) -> Self {
        // PyTorch calls Metal MPS.
        let names = [("metal", Device::Metal), ("mps", Device::Metal), ("cuda", Device::Cuda)];
        let found = names.into_iter().find(|(name, _)| text.to_lowercase().contains(name));
        Self { kind: found.map_or(Device::Cpu, |(_, kind)| kind), text }
    }
}

impl From<Device> for DeviceName {
    fn from(kind: Device) -> Self {
        Self { kind, text: kind.name().into() }
    }
}

impl From<DeviceName> for String {
    fn from(name: DeviceName) -> Self {
        name.text
    }
}

impl std::fmt::Display for DeviceName {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.text)
    }
}
