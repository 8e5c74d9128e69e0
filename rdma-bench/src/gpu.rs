//! `--use_cuda` and `--use_rocm`: buffers on a GPU.

use anyhow::{Result, anyhow, ensure};
use rdma::gpu::{Direct, Gpu, Vendor};
use rdma::{Context, ErrorKind};

use crate::plan::{Plan, Test};
use crate::report::document::GpuSetup;
use crate::tuning::Tuning;

/// The GPU that the flags name.
#[derive(Clone, Debug)]
pub struct GpuChoice {
    pub vendor: Vendor,
    pub index: u32,
    /// As in perftest, it overrides the index.
    pub pci_address: Option<String>,
    pub dmabuf: bool,
}

impl GpuChoice {
    /// Refuses what perftest does, and the tests that would leave the GPU out.
    pub fn check(&self, plan: &Plan, tuning: &Tuning) -> Result<()> {
        ensure!(
            !plan.test.is_transport() || plan.test == Test::TransferBw,
            "GPU memory is for the tests of raw verbs and for transfer-bw, not {}",
            plan.test.name()
        );
        if self.vendor == Vendor::Cuda {
            ensure!(
                plan.test != Test::WriteLat || plan.immediate,
                "write-lat cannot watch CUDA memory for a plain WRITE; use --write_with_imm"
            );
            ensure!(
                tuning.inline_size.is_none_or(|inline| inline < plan.sizes.largest()),
                "CUDA memory cannot be sent inline; leave out -I"
            );
        }
        Ok(())
    }

    /// As in perftest the flags pick one kind of GPUDirect, so that a check of it cannot pass on the other.
    pub fn open(&self) -> Result<Gpu> {
        let gpu = match &self.pci_address {
            Some(address) => Gpu::open_at(self.vendor, address),
            None => Gpu::open(self.vendor, self.index),
        };
        Ok(gpu?.only(if self.dmabuf { Direct::Dmabuf } else { Direct::PeerMemory }))
    }

    /// Says what the GPU is and how the device reaches it, or fails before any peer is kept waiting.
    pub fn describe(&self, gpu: &Gpu, context: &Context) -> Result<GpuSetup> {
        let flag = format!("--use_{}_dmabuf", self.vendor.to_string().to_lowercase());
        let (other, remedy) = match self.dmabuf {
            true => (Direct::PeerMemory, "leave out"),
            false => (Direct::Dmabuf, "add"),
        };
        match gpu.probe(context) {
            Ok(direct) => Ok(GpuSetup {
                vendor: gpu.vendor().to_string(),
                index: gpu.index(),
                name: gpu.name().into(),
                reached_by: direct.map_or("copies".into(), |direct| direct.to_string()),
            }),
            Err(error)
                if error.kind() == ErrorKind::NoGpuDirect
                    && gpu.clone().only(other).probe(context).is_ok() =>
            {
                Err(anyhow!("{error}; or {remedy} {flag}, since {other} works"))
            }
            Err(error) => Err(error.into()),
        }
    }
}
