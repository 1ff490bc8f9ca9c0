//! The NCCL functions that Hocket does not implement, which always fail. They are declared without
//! parameters, because the C calling convention lets a function ignore its arguments.

use crate::failure::misuse;

macro_rules! refuse {
    ($why:expr => $($name:ident),* $(,)?) => {
        export! {$(
            fn $name() {
                misuse::<()>($why)
            }
        )*}
    };
}

refuse!("Hocket does not have NCCL's compute fabric transport (CFT)" =>
    ncclGetCftDeviceLeInfo, ncclGetMultimemDeviceLeInfo, ncclGetPeerDeviceLeInfo,
    ncclCftBarrierCreateRequirement,
);
refuse!("this function serves only NCCL's own kernels" =>
    ncclGinInboxA2ACreateRequirement, ncclGinOutboxCreateRequirement,
);
refuse!("Hocket's connections are authenticated, but not encrypted" => ncclSetEncryption);
refuse!("Hocket does not have NCCL's parameters" =>
    ncclParamBind, ncclParamDumpAll, ncclParamGet, ncclParamGetAllParameterKeys, ncclParamGetI8,
    ncclParamGetI16, ncclParamGetI32, ncclParamGetI64, ncclParamGetU8, ncclParamGetU16,
    ncclParamGetU32, ncclParamGetU64, ncclParamGetParameter, ncclParamGetStr,
);
refuse!("Hocket reads NCCL_DEBUG once" => ncclResetDebugInit, ncclResetDebugInitInternal);
