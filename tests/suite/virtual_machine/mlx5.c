/* Reads the virtual NIC's log, and builds each entry again with rdma-core's helpers. Prints the
 * kind of each entry whose bytes are the same, and fails at any other. */
#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct entry {
    struct mlx5_wqe_ctrl_seg control;
    struct mlx5_wqe_raddr_seg remote;
    union {
        struct mlx5_wqe_data_seg data;
        struct {
            struct mlx5_wqe_inl_data_seg length;
            char word[8];
        } inlined;
    };
};

int main(void) {
    for (char line[1024], kind[8]; fgets(line, sizeof line, stdin);) {
        uint32_t number, queue, bytes, local_key, remote_key;
        uint64_t local, remote;
        const char *text = strstr(line, "entry ");
        if (!text ||
            sscanf(text,
                   "entry %u of queue %u: %7s of %u bytes, local %" SCNx64
                   " key %x, remote %" SCNx64 " key %x",
                   &number, &queue, kind, &bytes, &local, &local_key, &remote, &remote_key) != 8)
            continue;
        struct entry wanted;
        memset(&wanted, 0, sizeof wanted);
        const int opcode = strcmp(kind, "get") ? MLX5_OPCODE_RDMA_WRITE : MLX5_OPCODE_RDMA_READ;
        const int fence = strcmp(kind, "fenced") ? 0 : MLX5_WQE_CTRL_FENCE;
        mlx5dv_set_ctrl_seg(&wanted.control, number, opcode, 0, queue,
                            MLX5_WQE_CTRL_CQ_UPDATE | fence, sizeof wanted / 16, 0, 0);
        wanted.remote.raddr = htobe64(remote);
        wanted.remote.rkey = htobe32(remote_key);
        if (strcmp(kind, "store")) {
            mlx5dv_set_data_seg(&wanted.data, bytes, local_key, local);
        } else {
            wanted.inlined.length.byte_count = htobe32(bytes | MLX5_INLINE_SEG);
            memcpy(wanted.inlined.word, &local, sizeof local);
        }
        text = strchr(text, '[');
        for (size_t at = 0; at < sizeof wanted; at++) {
            unsigned found;
            if (sscanf(text + 1 + 4 * at, "%2x", &found) != 1 || found != ((uint8_t *)&wanted)[at])
                return printf("byte %zu differs in %s", at, line), 1;
        }
        printf("%s %u\n", kind, number);
    }
}
