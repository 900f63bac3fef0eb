//! Compiles the product's kernels for the CPU, in both of the shim's modes.

fn main() {
    println!("cargo::rerun-if-changed=src/shim.c");
    println!("cargo::rerun-if-changed=../../gpu/kernels/kernels.cu");
    for (mode, name) in [("EVERY_THREAD", "every_thread"), ("WHOLE_BLOCKS", "whole_blocks")] {
        cc::Build::new()
            .file("src/shim.c")
            .include("../../gpu/kernels")
            .define(mode, None)
            .opt_level(3)
            .debug(false)
            .flags(["-ffp-contract=off", "-fno-math-errno", "-Wno-unknown-pragmas"])
            .out_dir(format!("{}/{name}", std::env::var("OUT_DIR").unwrap_or_default()))
            .compile(name);
    }
}
