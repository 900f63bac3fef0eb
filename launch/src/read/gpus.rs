//! The memory that common GPUs offer to a process.

use shardlock_core::Bytes;

/// Names, and the total that CUDA reports in MiB, which is less than the size on the box.
/// Drivers differ by a few hundred MiB, so each figure is at the low end.
const GPUS: &[(&str, u64)] = &[
    ("a10", 22_500),
    ("a10g", 22_500),
    ("a100", 81_000),
    ("a100-40gb", 40_300),
    ("a100-80gb", 81_000),
    ("a30", 24_000),
    ("a40", 45_400),
    ("a4000", 15_900),
    ("a5000", 24_100),
    ("a6000", 48_500),
    ("a800", 81_000),
    ("b200", 182_600),
    ("gh200", 96_700),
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
    ("rtx-4080", 16_000),
    ("rtx-4090", 24_000),
    ("rtx-5080", 15_800),
    ("rtx-5090", 32_100),
    ("rtx-6000-ada", 48_500),
    ("rtx-pro-6000", 97_200),
    ("t4", 14_900),
    ("v100", 16_100),
    ("v100-16gb", 16_100),
    ("v100-32gb", 32_400),
];

/// Words in a driver's names that say nothing of the memory.
const NOISE: &str = "nvidia geforce tesla rtx sxm2 sxm3 sxm4 sxm5 sxm pcie hbm3e hbm3 generation blackwell \
                     server workstation maxq edition";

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
        let name = NOISE.split(' ').fold(name, |name, word| name.replace(word, ""));
        name.trim_end_matches(['g', 'b']).to_owned()
    };
    let typed = plain(name);
    let gpu = GPUS.iter().find(|(gpu, _)| plain(gpu) == typed);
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
            ("Tesla T4", "t4"),
            ("Tesla V100-SXM2-32GB", "v100-32gb"),
            ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
            ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ] {
            assert_eq!(gpu_memory(typed).unwrap(), gpu_memory(gpu).unwrap(), "{typed}");
        }
        assert!(gpu_memory("h100").unwrap() < Bytes::gib(80));
        assert_ne!(gpu_memory("h20"), gpu_memory("h200"));
        assert!(gpu_memory("tpu").unwrap_err().to_string().contains("--gpu-memory"));
    }
}
