// Reference implementations of the vendors' MMA instructions, built on `gather_from`. This follows
// prelude.h. NVIDIA's layouts are from the PTX manual, which calls `lane / 4` a group.

namespace emulator {

template <class T, int N> struct Values { T data[N]; };

template <class T, int N> UNCHECKED const Values<T, N>* gather_values(const T (&local)[N]) {
    return (const Values<T, N>*)gather(32, local, sizeof local);
}

inline float extract_16_bit(bool is_bf16, unsigned pair, int index) {
    const unsigned short bits = pair >> 16 * index;
    return is_bf16 ? __uint_as_float((unsigned)bits << 16) : f16_to_float(bits);
}

// The two rows of a 16 x 16 matrix A that this lane's accumulators need.
UNCHECKED inline Values<float, 32> gather_rows(bool is_bf16, const unsigned (&a)[4]) {
    const auto* all = gather_values(a);
    Values<float, 32> rows;
    for (int i = 0; i < 32; ++i) {
        const int lower = i / 16, k = i % 16, lane = threadIdx.x % 32 / 4 * 4 + k % 8 / 2;
        rows.data[i] = extract_16_bit(is_bf16, all[lane].data[lower + k / 8 * 2], k % 2);
    }
    return rows;
}

}  // namespace emulator

template <bool TRANSPOSE, int N> UNCHECKED void load_matrices(unsigned (&r)[N], const void* row) {
    if ((emulator::Size)row % 16) emulator::fault("ldmatrix reads a misaligned row");
    emulator::check(row, 16, false);
    const auto* rows = emulator::gather_values(*(const unsigned short(*)[8])row);
    const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int i = 0; i < N; ++i) {
        const auto* matrix = rows + 8 * i;
        r[i] = TRANSPOSE ? matrix[pair].data[group] | (unsigned)matrix[pair + 1].data[group] << 16
                         : matrix[group].data[pair] | (unsigned)matrix[group].data[pair + 1] << 16;
    }
}

template <bool IS_BF16>
UNCHECKED void mma_16_bit(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    const auto rows = emulator::gather_rows(IS_BF16, a);
    const auto* all = emulator::gather_values(b);
    for (int i = 0; i < 4; ++i) {
        const int column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 16; ++k) {
            const unsigned pair = all[column * 4 + k % 8 / 2].data[k / 8];
            c[i] += rows.data[i / 2 * 16 + k] * emulator::extract_16_bit(IS_BF16, pair, k % 2);
        }
    }
}

UNCHECKED inline void mma_f64(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
    const double local[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    const auto* all = emulator::gather_values(local);
    for (int i = 0; i < 4; ++i) {
        const int group = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 8; ++k) {
            c[i] += all[group * 4 + k % 4].data[i / 2 + k / 4 * 2] * all[column * 4 + k % 4].data[4 + k / 4];
        }
    }
}

// Bulk copies complete immediately here, and a barrier counts them.
inline void init_barriers(unsigned long long* first, int count) {
    for (int i = 0; i < count; ++i) first[i] = 0;
}

UNCHECKED inline void copy_bulk(void* shared, const void* global, unsigned bytes, unsigned long long* barrier) {
    if (((emulator::Size)shared | (emulator::Size)global | bytes) % 16) emulator::fault("a bulk copy is misaligned");
    emulator::check(shared, bytes, true);
    emulator::check(global, bytes, false);
    for (unsigned i = 0; i < bytes; ++i) ((char*)shared)[i] = ((const char*)global)[i];
    ++*barrier;
}

inline void wait_phase(unsigned long long* barrier, unsigned parity) {
    if (*barrier % 2 == parity) emulator::fault("a thread waits for a bulk copy that was not started");
}

// Warpgroup MMA instructions also complete immediately.
inline void wgmma_fence() {}
inline void wgmma_commit_and_wait() {}
template <class T> void fence_operand(T&) {}

// B consists of 8 x 8 matrices with 16 bytes per column: contiguous along N, `pitch` apart along K.
template <int ACCUMULATORS>
UNCHECKED void wgmma_bf16(float (&c)[ACCUMULATORS], const unsigned (&a)[4], const void* b, int pitch, int accumulate) {
    emulator::check(b, pitch + ACCUMULATORS * 32, false);
    const auto rows = emulator::gather_rows(true, a);
    for (int i = 0; i < ACCUMULATORS; ++i) {
        const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        float sum = accumulate ? c[i] : 0;
        for (int k = 0; k < 16; ++k) {
            const auto* line = (const unsigned short*)((const char*)b + k / 8 * pitch + column * 16);
            union { unsigned bits; float value; } component = {(unsigned)line[k % 8] << 16};
            sum += rows.data[i / 2 % 2 * 16 + k] * component.value;
        }
        c[i] = sum;
    }
}

// AMD's layouts are from its Matrix Instruction Calculator, which gives each element's lane and
// register. `get_row` inverts that for C, and `get_lane` maps a k of A or B to its first lane.
namespace emulator {

template <int WARP_SIZE, int K, class Accumulator, int ACCUMULATORS, class T, int VALUES, class Row, class Lane, class Widen>
UNCHECKED void mma_amd(Accumulator (&c)[ACCUMULATORS], const T (&a)[VALUES], const T (&b)[VALUES], Row get_row, Lane get_lane, Widen widen) {
    T local[2][VALUES];
    for (int i = 0; i < VALUES; ++i) local[0][i] = a[i], local[1][i] = b[i];
    const auto* all = (const T(*)[2][VALUES])gather(WARP_SIZE, local, sizeof local);
    const int lane = threadIdx.x % WARP_SIZE;
    if (WARP_SIZE == 32) {
        for (Size i = 0; i < sizeof local; ++i) {
            if (((const char*)all[lane])[i] != ((const char*)all[lane ^ 16])[i]) fault("WMMA's half waves differ");
        }
    }
    for (int k = 0; k < K; ++k) {
        const Accumulator b_value = widen(all[get_lane(k) + lane % 16][1][k % VALUES]);
        for (int i = 0; i < ACCUMULATORS; ++i) c[i] += widen(all[get_lane(k) + get_row(lane, i)][0][k % VALUES]) * b_value;
    }
}

template <bool IS_BF16> struct Widen {
    template <class T> UNCHECKED float operator()(const T& value) const { return extract_16_bit(IS_BF16, value.bits, 0); }
};

}  // namespace emulator

// V_MFMA_F32_16X16X16: C[i][j] is register i % 4 of lane 16 * (i / 4) + j.
template <bool IS_BF16, class T> void mma_amd(float (&c)[4], const T (&a)[4], const T (&b)[4]) {
    emulator::mma_amd<64, 16>(c, a, b, [](int lane, int i) { return lane / 16 * 4 + i; },
                                       [](int k) { return 16 * (k / 4); }, emulator::Widen<IS_BF16>());
}

// V_WMMA_F32_16X16X16: C[i][j] is register i / 2 of lane 16 * (i % 2) + j.
template <bool IS_BF16, class T> void mma_amd(float (&c)[8], const T (&a)[16], const T (&b)[16]) {
    emulator::mma_amd<32, 16>(c, a, b, [](int lane, int i) { return 2 * i + lane / 16; },
                                       [](int) { return 0; }, emulator::Widen<IS_BF16>());
}

// V_MFMA_F64_16X16X4: C[i][j] is register pair i / 4 of lane 16 * (i % 4) + j.
template <bool> void mma_amd(double (&c)[4], const double (&a)[1], const double (&b)[1]) {
    emulator::mma_amd<64, 4>(c, a, b, [](int lane, int i) { return 4 * i + lane / 16; },
                                      [](int k) { return 16 * k; }, [](double value) { return value; });
}
