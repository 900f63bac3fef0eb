use shardlock_gpu::collectives::{Nccl, NcclId};
use shardlock_gpu::device::DeviceError;
use shardlock_gpu::ranks::{Launcher, Place};

fn place(variables: &str) -> Result<Option<Place>, DeviceError> {
    Place::from_variables(|name| {
        let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
    })
}

#[test]
fn each_launcher_gives_a_place() {
    let slurm = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 SLURM_JOB_ID=9007 \
                 SLURM_STEP_NODELIST=r[1-2]-gpu[07,09-12],spare PMI_RANK=9 PMI_SIZE=16";
    let torchrun = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=1234\r";
    let nested = format!("{torchrun} {slurm}");
    let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 \
                    OMPI_COMM_WORLD_LOCAL_SIZE=2";
    let hydra = "PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MASTER_ADDR=head SHARDLOCK_PORT=7";
    for (variables, expected) in [
        (slurm, (Launcher::Slurm, [9, 16, 1], Some("r1-gpu07"), 20_007)),
        (torchrun, (Launcher::Torchrun, [3, 4, 1], Some("head"), 21_234)),
        (&nested, (Launcher::Torchrun, [3, 4, 1], Some("head"), 21_234)),
        (open_mpi, (Launcher::OpenMpi, [1, 2, 1], None, 22_500)),
        (hydra, (Launcher::Hydra, [2, 4, 0], Some("head"), 7)),
        ("RANK=0 WORLD_SIZE=1 MASTER_PORT=45001", (Launcher::Torchrun, [0, 1, 0], None, 20_001)),
        ("RANK=0 WORLD_SIZE=1 MASTER_PORT=29501", (Launcher::Torchrun, [0, 1, 0], None, 22_501)),
        ("RANK=0 WORLD_SIZE=1", (Launcher::Torchrun, [0, 1, 0], None, 22_500)),
    ] {
        let Place { launcher, rank, size, local_rank, host, port, .. } =
            place(variables).unwrap().unwrap();
        assert_eq!((launcher, [rank, size, local_rank], host.as_deref(), port), expected);
    }
}

#[test]
fn a_shell_or_a_batch_script_is_no_launch() {
    for variables in ["", "RANK=16", "RANK= WORLD_SIZE=", "SLURM_PROCID=0 SLURM_NTASKS=8"] {
        assert_eq!(place(variables), Ok(None), "{variables}");
    }
}

#[test]
fn a_bad_variable_is_named() {
    for (variables, expected) in [
        ("RANK=x WORLD_SIZE=2", "RANK=\"x\" is not a number"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 is not below WORLD_SIZE=2"),
        ("RANK=1 WORLD_SIZE=2", "LOCAL_RANK is not set"),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=0", "set MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=1 MASTER_PORT=70000", "MASTER_PORT=\"70000\""),
    ] {
        let message = place(variables).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
#[ignore = "needs the nvidia-nccl-cu12 wheel in VIRTUAL_ENV; .ci/steps/kernels.sh runs it"]
fn finds_nvidias_nccl() {
    assert!(Nccl::version().unwrap().starts_with("2."));
    // CI keeps NCCL on loopback, with `NCCL_SOCKET_IFNAME`.
    let address = NcclId::generate().unwrap().address().unwrap();
    assert!(address.ip().is_loopback() && address.port() > 0, "{address}");
}
