/* multiply_weights TYPE ROWS COLUMNS INPUTS: one matmul with the best kernel set. Standard input has the
 * weights and then the inputs, as floats [INPUTS, COLUMNS]. Standard output gets floats [INPUTS, ROWS]. */
#include "backend/device.h"
#include "base/arith.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool run_matmul(struct device *device, enum dtype type, uint32_t rows, uint32_t columns,
                       uint32_t count)
{
    sl_error error;
    uint64_t weight_bytes = rows * dtype_bytes(type, columns), input_bytes = sizeof(float) * count * columns;
    uint64_t output_bytes = sizeof(float) * count * rows,
             workspace_bytes = count * matmul_input_bytes(columns);
    uint64_t bytes = workspace_bytes + input_bytes + output_bytes + weight_bytes;
    buffer *workspace = device->allocate(device, bytes, &error);
    if (!workspace)
        return false;
    buffer *input = buffer_at(workspace, workspace_bytes), *output = buffer_at(input, input_bytes);
    buffer *weights = buffer_at(output, output_bytes);
    bool ok =
        fread(cpu_memory(weights), weight_bytes, 1, stdin) && fread(cpu_memory(input), input_bytes, 1, stdin);
    if (ok) {
        struct matmul_input operand = {{input, count, columns, columns}, workspace, 0};
        device->matmul(device,
                       &(struct matmul){{type, weights, rows, .columns = columns},
                                        &operand,
                                        .output = {output, count, rows, rows}},
                       1);
        ok = fwrite(cpu_memory(output), output_bytes, 1, stdout);
    }
    device->release(device, workspace, bytes);
    return ok;
}

int main(int argc, char **argv)
{
    for (enum dtype type = 0; argc == 5 && type < DTYPE_COUNT; type++) {
        if (strcmp(argv[1], dtypes[type].name) != 0)
            continue;
        sl_error error;
        struct ledger ledger = {.budget = GIB};
        struct device *device = cpu_open(NULL, 1, &ledger, &error);
        if (!device)
            return 1;
        bool ok = run_matmul(device, type, strtoul(argv[2], NULL, 10), strtoul(argv[3], NULL, 10),
                             strtoul(argv[4], NULL, 10));
        device->close(device);
        return !ok;
    }
    return 2;
}
