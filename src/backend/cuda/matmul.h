/* Launching matmuls, for cuda/matmul.c's operations and for the experts'. */
#pragma once

#include "backend/cuda/cuda_device.h"

/* Describes a matmul whose input is in floats. */
struct matmul_args matmul_args_of(const struct cuda_device *cuda, const struct weights *weights,
                                  struct rows input, struct rows output);

/* Makes it take quantized rows instead. */
void matmul_use_quantized(struct matmul_args *args, struct rows quantized);

/* Makes it take the input in 8 bits, if its weights do. A small matvec is left to quantize for itself. */
void matmul_quantize(struct cuda_device *cuda, struct matmul_args *args, enum kernel kernel,
                     struct matmul_input *input);

/* `few` is whether there are too few inputs for each weight to fill the tensor cores. */
enum kernel matmul_kernel(const struct matrix_view *weights, bool transposed, bool few);

/* The most inputs that a block should take, if its weights have about `inputs`. */
uint32_t matmul_tile_inputs(const struct cuda_device *cuda, enum kernel kernel,
                            const struct matmul_args *args, uint32_t inputs);

/* Launches the first `count` matmuls of a list whose header is filled in, for so many tiles of inputs. */
void matmul_launch(struct cuda_device *cuda, enum kernel kernel, struct matmul_list *list, uint32_t count,
                   uint32_t tiles);
