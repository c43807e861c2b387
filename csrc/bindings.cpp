// The Python module.
#include "casters.h"
#include "kernels/api.h"
#include "kernels/attention_sm90/attention.h"
#include "kernels/gemm.h"

namespace py = pybind11;
using namespace te_backend;

void bind_userbuffers(py::module_ module);

// Of the CUDA graph that the stream is capturing. No two captures in a process have the same.
static unsigned long long capture_id(DeviceStream stream) {
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream.get(), &status, &id));
  return id;
}

namespace pybind11::detail {

FROM_INTEGER(DType);
FROM_INTEGER(Granularity);
FROM_INTEGER(Activation);
FROM_INTEGER(Normalize);
FROM_TUPLE(DeviceStream, int, Address);
FROM_TUPLE(Matrix, DType, int64_t, int);
FROM_TUPLE(Groups, Address, int, int);
FROM_TUPLE(Fingerprint, Address, int, int64_t, Address);
FROM_TUPLE(Gate, float, float);
FROM_TUPLE(Dropout, Address, unsigned, float);
FROM_TUPLE(RowBiases, Address, Address, Groups);
FROM_TUPLE(Heads, Address, int64_t, int64_t, int64_t);
FROM_TUPLE(HeadLayout, unsigned, unsigned, unsigned, unsigned, bool);
FROM_TUPLE(GemmOperand, DType, int64_t, int64_t, bool, Granularity);
FROM_NAMED_TUPLE(OutputPointers, FIELD(plain), FIELD(rowwise), FIELD(rowwise_scales),
                 FIELD(transposed), FIELD(transposed_scales), FIELD(column_sums),
                 FIELD(expected_amax), FIELD(measured_amax), FIELD(recorded_amax),
                 FIELD(granularity), FIELD(e5m2), FIELD(measure), FIELD(groups));
FROM_NAMED_TUPLE(GemmData, FIELD(a), FIELD(a_scales), FIELD(b), FIELD(b_scales), FIELD(bias),
                 FIELD(output));
FROM_NAMED_TUPLE(GemmMatrix, FIELD(dtype), FIELD(rows), FIELD(cols), FIELD(data), FIELD(scales));
FROM_NAMED_TUPLE(ActivationCall, FIELD(function), FIELD(gated), FIELD(gate), FIELD(input),
                 FIELD(input_scales), FIELD(bias), FIELD(weights), FIELD(tile_amax));
FROM_NAMED_TUPLE(Norm, FIELD(weight), FIELD(bias), FIELD(mean), FIELD(rstd), FIELD(zero_centered));
FROM_NAMED_TUPLE(RowShares, FIELD(long_blocks), FIELD(short_blocks));
FROM_NAMED_TUPLE(Rotation, FIELD(angles), FIELD(width), FIELD(interleaved), FIELD(inverse),
                 FIELD(magnitude));
FROM_NAMED_TUPLE(HeadNorm, FIELD(weight), FIELD(bias), FIELD(weight_sums), FIELD(bias_sums),
                 FIELD(epsilon), FIELD(zero_centered));
FROM_NAMED_TUPLE(LatentRotation, FIELD(cosines), FIELD(sines), FIELD(width), FIELD(inverse));
FROM_NAMED_TUPLE(Router, FIELD(top_k), FIELD(sigmoid), FIELD(normalize), FIELD(groups),
                 FIELD(top_groups), FIELD(scale), FIELD(keeps_all));
FROM_NAMED_TUPLE(AdamPointers, FIELD(parameter), FIELD(grad), FIELD(exp_avg), FIELD(exp_avg_sq),
                 FIELD(master), FIELD(size));
FROM_NAMED_TUPLE(Adam, FIELD(parameter), FIELD(grad), FIELD(exp_avg), FIELD(exp_avg_sq),
                 FIELD(remainders), FIELD(beta1), FIELD(beta2), FIELD(first_rate),
                 FIELD(second_rate), FIELD(step_size), FIELD(second_gain), FIELD(eps), FIELD(l2),
                 FIELD(decay));
FROM_NAMED_TUPLE(MasterPointers, FIELD(master), FIELD(grad), FIELD(exp_avg), FIELD(exp_avg_sq),
                 FIELD(weight), FIELD(amax), FIELD(size));
FROM_NAMED_TUPLE(ShardPointers, FIELD(master), FIELD(amax), FIELD(bytes), FIELD(size));
FROM_NAMED_TUPLE(ChecksumPointers, FIELD(values), FIELD(sum), FIELD(size));
FROM_NAMED_TUPLE(AttentionInput, FIELD(values), FIELD(token_stride), FIELD(batch_stride),
                 FIELD(head_stride), FIELD(tokens), FIELD(heads), FIELD(width), FIELD(ranges),
                 FIELD(norms), FIELD(rows), FIELD(columns));
FROM_NAMED_TUPLE(Fp8Attention, FIELD(dtype), FIELD(batch), FIELD(queries), FIELD(keys),
                 FIELD(heads), FIELD(groups), FIELD(qk_width), FIELD(v_width), FIELD(tile_width),
                 FIELD(scale), FIELD(before), FIELD(after), FIELD(query_ranges), FIELD(key_ranges),
                 FIELD(norms), FIELD(counters), FIELD(output), FIELD(lse), FIELD(statistics),
                 FIELD(e5m2_weights));
FROM_NAMED_TUPLE(AttentionTiles, FIELD(q), FIELD(q_columns), FIELD(k), FIELD(k_columns), FIELD(v),
                 FIELD(v_columns), FIELD(grad), FIELD(grad_columns));
FROM_NAMED_TUPLE(AttentionGrads, FIELD(dq), FIELD(dk), FIELD(dv), FIELD(parts), FIELD(sums));
FROM_NAMED_TUPLE(Fp8Reference, FIELD(data), FIELD(scales), FIELD(pitch), FIELD(scales_pitch),
                 FIELD(granularity), FIELD(e5m2), FIELD(transposed));

}  // namespace pybind11::detail

PYBIND11_MODULE(_kernels, module) {
  module.doc() = "te-backend's CUDA kernels. Call them through te_backend.ops, which checks.";
  module.attr("architectures") = TE_BACKEND_ARCHITECTURES;
  module.attr("cuda_version") = CUDART_VERSION;
  py::dict struct_fields;
  struct_fields["OutputPointers"] = py::detail::type_caster<OutputPointers>::names();
  struct_fields["GemmData"] = py::detail::type_caster<GemmData>::names();
  struct_fields["GemmMatrix"] = py::detail::type_caster<GemmMatrix>::names();
  struct_fields["ActivationCall"] = py::detail::type_caster<ActivationCall>::names();
  struct_fields["Norm"] = py::detail::type_caster<Norm>::names();
  struct_fields["Rotation"] = py::detail::type_caster<Rotation>::names();
  struct_fields["HeadNorm"] = py::detail::type_caster<HeadNorm>::names();
  struct_fields["RowShares"] = py::detail::type_caster<RowShares>::names();
  struct_fields["LatentRotation"] = py::detail::type_caster<LatentRotation>::names();
  struct_fields["Router"] = py::detail::type_caster<Router>::names();
  struct_fields["Fp8Reference"] = py::detail::type_caster<Fp8Reference>::names();
  struct_fields["AdamPointers"] = py::detail::type_caster<AdamPointers>::names();
  struct_fields["Adam"] = py::detail::type_caster<Adam>::names();
  struct_fields["MasterPointers"] = py::detail::type_caster<MasterPointers>::names();
  struct_fields["ShardPointers"] = py::detail::type_caster<ShardPointers>::names();
  struct_fields["ChecksumPointers"] = py::detail::type_caster<ChecksumPointers>::names();
  struct_fields["AttentionInput"] = py::detail::type_caster<AttentionInput>::names();
  struct_fields["Fp8Attention"] = py::detail::type_caster<Fp8Attention>::names();
  struct_fields["AttentionTiles"] = py::detail::type_caster<AttentionTiles>::names();
  struct_fields["AttentionGrads"] = py::detail::type_caster<AttentionGrads>::names();
  module.attr("struct_fields") = struct_fields;
  module.def("cast", &te_backend::cast);
  module.def("cast_stack", &cast_stack);
  module.def("transpose_fp8", &transpose_fp8);
  module.def("sum_rows", &sum_rows);
  module.def("sum_parts", &sum_parts);
  module.def("adam_step", &adam_step);
  module.def("master_adam_step", &master_adam_step);
  module.def("cast_masters", &cast_masters);
  module.def("add_checksums", &add_checksums);
  module.def("take_fingerprint", &take_fingerprint);
  module.def("compare_fingerprint", &compare_fingerprint);
  module.def("update_scales", &update_scales);
  module.def("accumulate_stats", &accumulate_stats);
  module.def("norm_forward", &norm_forward);
  module.def("norm_rebuild", &norm_rebuild);
  module.def("norm_backward", &norm_backward);
  module.def("bias_dropout_add", &bias_dropout_add);
  module.def("activation_forward", &activation_forward);
  module.def("activation_backward", &activation_backward);
  module.def("plan_groups", &plan_groups);
  module.def("upload_addresses", &upload_addresses);
  module.def("stack_vectors", &stack_vectors);
  module.def("router_forward", &router_forward);
  module.def("router_backward", &router_backward);
  module.def("split_floats", &split_floats);
  module.def("route", &route);
  module.def("reorder_chunks", &reorder_chunks);
  module.def("spread_over_choices", &spread_over_choices);
  module.def("permute", &permute);
  module.def("unpermute", &unpermute);
  module.def("add_biases", &add_biases);
  module.def("biases_backward", &biases_backward);
  module.def("grouped_gemm", &grouped_gemm);
  module.def("grouped_weight_grad", &grouped_weight_grad);
  module.def("gather_heads", &gather_heads);
  module.def("qk_norm_forward", &qk_norm_forward);
  module.def("qk_norm_backward", &qk_norm_backward);
  module.def("join_heads", &join_heads);
  module.def("rotate_in_place", &rotate_in_place);
  module.def("measure_heads", &measure_heads);
  module.def("cast_heads", &cast_heads);
  module.def("fp8_attention_forward", &fp8_attention_forward);
  module.def("fp8_attention_backward", &fp8_attention_backward);
  module.def("scale_rows", &scale_rows);
  module.def("dot_rows", &dot_rows);
  module.def("softmax_statistics", &softmax_statistics);
  module.def("cross_entropy_backward", &cross_entropy_backward);
  module.def("driver_version", &driver_version);
  module.def("capture_id", &capture_id);
  module.def("choose_cublas", &choose_cublas);
  module.def("cublas_version", &cublas_version);
  py::class_<Gemm>(module, "Gemm")
      .def(py::init<int, GemmOperand, GemmOperand, int64_t, DType, bool, bool, GemmData, size_t>())
      .def_property_readonly("algorithms", &Gemm::algorithms)
      .def("splits_like_first", &Gemm::splits_like_first)
      .def("follow", &Gemm::follow)
      .def("run", &Gemm::run);
  bind_userbuffers(module.def_submodule("userbuffers"));
}
