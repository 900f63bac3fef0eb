//! Compiles the product's kernels for the CPU, in both of the shim's modes.

fn main() {
    println!("cargo::rerun-if-changed=src/shim.c");
    println!("cargo::rerun-if-changed=../../gpu/kernels/kernels.cu");
    // A GPU faults on a vector that is not aligned, and a CPU has to be told to.
    let strict = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"];
    for (mode, name, flags) in
        [("EVERY_THREAD", "every_thread", &strict[..]), ("WHOLE_BLOCKS", "whole_blocks", &[])]
    {
        cc::Build::new()
            .file("src/shim.c")
            .include("../../gpu/kernels")
            .define(mode, None)
            .opt_level(3)
            .debug(false)
            .flags(["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"])
            // The kernels fill their arrays of loads under the same conditions as they read them,
            // which GCC cannot follow. The empty kernel needs no call here.
            .flags(["-Wno-unknown-pragmas", "-Wno-maybe-uninitialized", "-Wno-uninitialized"])
            .flag("-Wno-unused-function")
            .flags(flags)
            .out_dir(format!("{}/{name}", std::env::var("OUT_DIR").unwrap_or_default()))
            .compile(name);
    }
}
