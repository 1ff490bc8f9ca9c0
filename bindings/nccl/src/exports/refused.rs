//! The NCCL functions that Hocket does not implement, which always fail. They are declared without
//! parameters, because the C calling convention lets a function ignore its arguments.

use std::ffi::c_int;

use crate::abi::Team;
use crate::failure::misuse;

const DEVICE: &str = "Hocket does not have NCCL's device API";

macro_rules! refuse {
    ($why:expr => $($name:ident),* $(,)?) => {
        export! {$(
            fn $name() {
                misuse::<()>($why)
            }
        )*}
    };
}

refuse!(DEVICE =>
    ncclDevCommCreate, ncclDevCommDestroy, ncclGetCftDeviceLeInfo, ncclGetLsaDevicePointer,
    ncclGetLsaMultimemDevicePointer, ncclGetMultimemDeviceLeInfo, ncclGetMultimemDevicePointer,
    ncclGetPeerDeviceLeInfo, ncclGetPeerDevicePointer, ncclGinBarrierCreateRequirement,
    ncclGinInboxA2ACreateRequirement, ncclGinOutboxCreateRequirement, ncclLLA2ACreateRequirement,
    ncclLsaBarrierCreateRequirement, ncclCftBarrierCreateRequirement,
);
refuse!("Hocket's connections are authenticated, but not encrypted" => ncclSetEncryption);
refuse!("Hocket does not have NCCL's parameters" =>
    ncclParamBind, ncclParamDumpAll, ncclParamGet, ncclParamGetAllParameterKeys, ncclParamGetI8,
    ncclParamGetI16, ncclParamGetI32, ncclParamGetI64, ncclParamGetU8, ncclParamGetU16,
    ncclParamGetU32, ncclParamGetU64, ncclParamGetParameter, ncclParamGetStr,
);
refuse!("Hocket reads NCCL_DEBUG once" => ncclResetDebugInit, ncclResetDebugInitInternal);

export!(
    #[on_failure(Team::default())]
    fn ncclTeamCft() -> Team {
        misuse(DEVICE)
    }

    #[on_failure(Team::default())]
    fn ncclTeamCftMultimem() -> Team {
        misuse(DEVICE)
    }

    #[on_failure(0)]
    fn ncclLLA2ACalcSlots() -> c_int {
        misuse(DEVICE)
    }
);
