/* The structures of NCCL's device API, as far as C can see them. */
#include <assert.h>
#include <limits.h>
#include <stdalign.h>
#include <nccl_device/host.h>
#include <nccl_device/gin/proxy/gin_proxy_device_host_common.h>
