//! Compiles our CUDA kernels to PTX, which the binary carries.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=src/kernels/cuda");
    #[cfg(feature = "cuda")]
    cudaforge::KernelBuilder::new()
        .source_dir("src/kernels/cuda")
        .watch(["src/kernels/cuda/block.cuh", "src/kernels/cuda/tensor_core.cuh"])
        .args(["-std=c++17", "-O3"])
        .build_ptx()?;
    Ok(())
}
