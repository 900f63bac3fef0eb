//! The memory that common GPUs offer to a process.

use shardlock_core::Bytes;

/// Names, and the total that CUDA reports in MiB, which is less than the size on the box.
/// Drivers differ by a few hundred MiB, so each figure is at the low end.
const GPUS: &[(&str, u64)] = &[
    ("a10", 22_500),
    ("a100", 81_000),
    ("a100-40gb", 40_300),
    ("a100-80gb", 81_000),
    ("a40", 45_400),
    ("a6000", 48_500),
    ("a800", 81_000),
    ("b200", 182_600),
    ("h100", 81_000),
    ("h100-80gb", 81_000),
    ("h100-nvl", 95_200),
    ("h20", 97_200),
    ("h200", 143_000),
    ("h800", 81_000),
    ("l20", 45_400),
    ("l4", 22_400),
    ("l40", 45_400),
    ("l40s", 45_400),
    ("rtx-3090", 24_100),
    ("rtx-4090", 24_000),
    ("rtx-5090", 32_100),
    ("rtx-pro-6000", 97_200),
];

/// A GPU that is not in the table.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown GPU `{0}`; give its size with --gpu-memory, or one of: {known}", known = gpu_names().join(", "))]
pub struct UnknownGpu(String);

/// The GPUs that are known by name.
pub fn gpu_names() -> Vec<&'static str> {
    GPUS.iter().map(|(name, _)| *name).collect()
}

/// The usable memory of a GPU named as `h100`, `NVIDIA A100-40GB` or `RTX 4090`.
pub fn gpu_memory(name: &str) -> Result<Bytes, UnknownGpu> {
    let plain = |name: &str| {
        let mut name = name.to_ascii_lowercase();
        name.retain(|c| c.is_ascii_alphanumeric());
        let noise = ["nvidia", "geforce", "rtx", "sxm4", "sxm5", "sxm", "pcie", "hbm3"];
        let name = noise.iter().fold(name, |name, word| name.replace(word, ""));
        name.trim_end_matches(['g', 'b']).to_owned()
    };
    let gpu = GPUS.iter().find(|(gpu, _)| plain(gpu) == plain(name));
    gpu.map(|&(_, mib)| Bytes::mib(mib)).ok_or_else(|| UnknownGpu(name.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_found_as_the_driver_names_them() {
        for (typed, gpu) in [
            ("NVIDIA H100 80GB HBM3", "h100"),
            ("A100-SXM4-40GB", "a100-40gb"),
            ("a100_40g", "a100-40gb"),
            ("4090", "rtx-4090"),
        ] {
            assert_eq!(gpu_memory(typed).unwrap(), gpu_memory(gpu).unwrap(), "{typed}");
        }
        assert!(gpu_memory("h100").unwrap() < Bytes::gib(80));
        assert_ne!(gpu_memory("h20"), gpu_memory("h200"));
        assert!(gpu_memory("tpu").unwrap_err().to_string().contains("--gpu-memory"));
    }
}
