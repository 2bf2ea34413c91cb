// Hand-written CUDA for the workloads in workloads.py. gpu_cupy.py lays the data out.
//
// What a thread reads from its own row is stored by component, so that a warp's loads coalesce. What
// it gathers is a float4, which is one load. Neighbour lists are padded, with slot k of all rows
// together. Rows stay in the order in which they are given.

#define ROW(i, n) \
    const int i = blockIdx.x * blockDim.x + threadIdx.x; \
    if (i >= n) return

__device__ __forceinline__ float3 operator+(float3 a, float3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
__device__ __forceinline__ float3 operator-(float3 a, float3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
__device__ __forceinline__ float3 operator*(float s, float3 a) { return {s * a.x, s * a.y, s * a.z}; }
__device__ __forceinline__ float dot(float3 a, float3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
__device__ __forceinline__ float3 cross(float3 a, float3 b) {
    return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}
__device__ __forceinline__ float3 xyz(float4 a) { return {a.x, a.y, a.z}; }
__device__ __forceinline__ float4 with_w(float3 a, float w) { return {a.x, a.y, a.z, w}; }
__device__ __forceinline__ float3 load(const float *a, int n, int i) { return {a[i], a[n + i], a[2 * n + i]}; }
__device__ __forceinline__ void store(float *a, int n, int i, float3 v) { a[i] = v.x, a[n + i] = v.y, a[2 * n + i] = v.z; }
__device__ __forceinline__ void scatter(float *a, int n, int i, float3 v) {
    atomicAdd(a + i, v.x), atomicAdd(a + n + i, v.y), atomicAdd(a + 2 * n + i, v.z);
}

extern "C" __global__ void increment(int n, float *x) {
    ROW(i, n);
    x[i] += 1;
}

// One pass: the new positions go to a second array.
extern "C" __global__ void springs(int n, const float4 *__restrict__ pos, float4 *__restrict__ moved,
                                   float *__restrict__ vel, const int *__restrict__ degree,
                                   const int *__restrict__ nbr, const float *__restrict__ rest,
                                   float k, float dt, float damping) {
    ROW(i, n);
    const float3 p = xyz(pos[i]);
    float3 f = {0, 0, 0};
    for (int e = i, end = degree[i] * n; e < end; e += n) {
        const float3 r = xyz(pos[nbr[e]]) - p;
        f = f + (1 - rest[e] * rsqrtf(dot(r, r))) * r;
    }
    const float3 v = damping * (load(vel, n, i) + dt * k * f);
    store(vel, n, i, v);
    moved[i] = with_w(p + dt * v, 0);
}

// For heat, a vertex is its position and, in w, its temperature.
extern "C" __global__ void heat_scatter(int count, int n, const int2 *__restrict__ edges,
                                        const float4 *__restrict__ verts, float *__restrict__ sums) {
    ROW(e, count);
    const int2 ends = edges[e];
    const float4 a = verts[ends.x], b = verts[ends.y];
    const float3 r = xyz(a) - xyz(b);
    const float s = rsqrtf(dot(r, r)), q = (a.w - b.w) * s;
    atomicAdd(sums + ends.x, -q), atomicAdd(sums + n + ends.x, s);
    atomicAdd(sums + ends.y, q), atomicAdd(sums + n + ends.y, s);
}

extern "C" __global__ void heat_relax(int n, float4 *__restrict__ verts, float *__restrict__ sums, float rate) {
    ROW(i, n);
    verts[i].w += rate * sums[i] / sums[n + i];
    sums[i] = sums[n + i] = 0;
}

extern "C" __global__ void heat_gather(int n, const float4 *__restrict__ verts, float4 *__restrict__ next,
                                       const int *__restrict__ degree, const int *__restrict__ nbr, float rate) {
    ROW(i, n);
    const float4 a = verts[i];
    float flux = 0, weight = 0;
    for (int e = i, end = degree[i] * n; e < end; e += n) {
        const float4 b = verts[nbr[e]];
        const float3 r = xyz(a) - xyz(b);
        const float s = rsqrtf(dot(r, r));
        flux += (b.w - a.w) * s, weight += s;
    }
    next[i] = with_w(xyz(a), a.w + rate * flux / weight);
}

// Four cells a thread. A row holds `quads` of those.
extern "C" __global__ void sweep(int rows, int quads, const float4 *__restrict__ u, float4 *__restrict__ out) {
    const int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= rows || j >= quads) return;
    const int at = i * quads + j;
    const float4 c = u[at], up = u[i ? at - quads : at], down = u[i < rows - 1 ? at + quads : at];
    const float left = j ? u[at - 1].w : c.x, right = j < quads - 1 ? u[at + 1].x : c.w;
    out[at] = make_float4(0.2f * (c.x + up.x + down.x + left + c.y), 0.2f * (c.y + up.y + down.y + c.x + c.z),
                          0.2f * (c.z + up.z + down.z + c.y + c.w), 0.2f * (c.w + up.w + down.w + c.z + right));
}

// B holds the rows of Bm. D, F, P and the cofactors are held by column.
extern "C" __global__ void tet_forces(int count, int n, const int4 *__restrict__ tets, const float *__restrict__ Bm,
                                      const float *__restrict__ volume, const float4 *__restrict__ pos,
                                      float *__restrict__ force, float mu, float lam) {
    ROW(t, count);
    const int4 v = tets[t];
    const float3 origin = xyz(pos[v.x]);
    const float3 D0 = xyz(pos[v.y]) - origin, D1 = xyz(pos[v.z]) - origin, D2 = xyz(pos[v.w]) - origin;
    const float3 B0 = load(Bm, count, t), B1 = load(Bm + 3 * count, count, t), B2 = load(Bm + 6 * count, count, t);
    const float3 F0 = B0.x * D0 + B1.x * D1 + B2.x * D2;
    const float3 F1 = B0.y * D0 + B1.y * D1 + B2.y * D2;
    const float3 F2 = B0.z * D0 + B1.z * D1 + B2.z * D2;
    const float3 C0 = cross(F1, F2), C1 = cross(F2, F0), C2 = cross(F0, F1);
    const float J = dot(F0, C0), w = -volume[t], a = w * mu, b = w * (lam * logf(J) - mu) / J;
    const float3 P0 = a * F0 + b * C0, P1 = a * F1 + b * C1, P2 = a * F2 + b * C2;
    const float3 H0 = B0.x * P0 + B0.y * P1 + B0.z * P2;
    const float3 H1 = B1.x * P0 + B1.y * P1 + B1.z * P2;
    const float3 H2 = B2.x * P0 + B2.y * P1 + B2.z * P2;
    scatter(force, n, v.x, -1.0f * (H0 + H1 + H2));
    scatter(force, n, v.y, H0), scatter(force, n, v.z, H1), scatter(force, n, v.w, H2);
}

extern "C" __global__ void tet_move(int n, float4 *__restrict__ pos, float *__restrict__ vel,
                                    float *__restrict__ force, float dt, float damping) {
    ROW(i, n);
    const float3 v = damping * (load(vel, n, i) + dt * load(force, n, i));
    store(vel, n, i, v), store(force, n, i, {0, 0, 0});
    pos[i] = with_w(xyz(pos[i]) + dt * v, 0);
}

struct Spline {
    int base;
    float t, w[3];
    __device__ __forceinline__ Spline(float x) : base(x - 0.5f), t(x - base) {
        w[0] = 0.5f * (1.5f - t) * (1.5f - t), w[1] = 0.75f - (t - 1) * (t - 1), w[2] = 0.5f * (t - 0.5f) * (t - 0.5f);
    }
};

// `sums` holds momentum and mass.
extern "C" __global__ void to_grid(int count, int n, const float2 *__restrict__ x, const float2 *__restrict__ v,
                                   const float4 *__restrict__ C, const float *__restrict__ J,
                                   float *__restrict__ sums, float stiffness) {
    ROW(p, count);
    const float2 at = x[p], u = v[p];
    const float4 c = C[p];
    const Spline sx(at.x * n), sy(at.y * n);
    const float h = 1.0f / n, s = stiffness * (J[p] - 1);
#pragma unroll
    for (int o = 0; o < 9; o++) {
        const int i = o / 3, j = o % 3;
        const float rx = (i - sx.t) * h, ry = (j - sy.t) * h;
        const float3 share = {u.x + (c.x - s) * rx + c.y * ry, u.y + c.z * rx + (c.w - s) * ry, 1};
        scatter(sums, n * n, (sx.base + i) * n + sy.base + j, sx.w[i] * sy.w[j] * share);
    }
}

// It also clears the sums for the next step.
extern "C" __global__ void on_grid(int n, float *__restrict__ sums, float2 *__restrict__ grid, int wall, float fall) {
    ROW(node, n * n);
    float3 g = load(sums, n * n, node);
    store(sums, n * n, node, {0, 0, 0});
    if (g.z > 0) g = (1 / g.z) * g;
    g.y -= fall;
    const int i = node / n, j = node % n;
    if ((i < wall && g.x < 0) || (i >= n - wall && g.x > 0)) g.x = 0;
    if ((j < wall && g.y < 0) || (j >= n - wall && g.y > 0)) g.y = 0;
    grid[node] = make_float2(g.x, g.y);
}

extern "C" __global__ void to_particles(int count, int n, float2 *__restrict__ x, float2 *__restrict__ v,
                                        float4 *__restrict__ C, float *__restrict__ J,
                                        const float2 *__restrict__ grid, float dt) {
    ROW(p, count);
    const float2 at = x[p];
    const Spline sx(at.x * n), sy(at.y * n);
    float2 u = {0, 0};
    float4 c = {0, 0, 0, 0};
#pragma unroll
    for (int o = 0; o < 9; o++) {
        const int i = o / 3, j = o % 3;
        const float2 g = grid[(sx.base + i) * n + sy.base + j];
        const float w = sx.w[i] * sy.w[j], rx = 4.0f * n * (i - sx.t), ry = 4.0f * n * (j - sy.t);
        u.x += w * g.x, u.y += w * g.y;
        c.x += w * g.x * rx, c.y += w * g.x * ry, c.z += w * g.y * rx, c.w += w * g.y * ry;
    }
    const float low = 1.0f / n, high = 1 - 2 * low;
    x[p] = make_float2(fminf(fmaxf(at.x + dt * u.x, low), high), fminf(fmaxf(at.y + dt * u.y, low), high));
    v[p] = u, C[p] = c;
    J[p] *= 1 + dt * (c.x + c.w);
}

extern "C" __global__ void skin(int n, const float4 *__restrict__ quat, const float4 *__restrict__ origin,
                                const int *__restrict__ joint, const float *__restrict__ local,
                                const float *__restrict__ bias, float *__restrict__ out) {
    ROW(i, n);
    const int j = joint[i];
    const float4 q = quat[j];
    const float3 p = load(local, n, i), t = 2.0f * cross(xyz(q), p);
    store(out, n, i, bias[i] * (p + q.w * t + cross(xyz(q), t) + xyz(origin[j])));
}

// All of a block's threads must call it.
__device__ __forceinline__ void add_to(double *total, double value) {
    __shared__ double warps[32];
    for (int step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    value = threadIdx.x < blockDim.x / 32 ? warps[threadIdx.x] : 0;
    for (int step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
    if (threadIdx.x == 0) atomicAdd(total, value);
}

// Conjugate gradients has a thread for each of the m = 3n unknowns. Each iteration has sums of its
// own, so that none has to be cleared in between.
extern "C" __global__ void cg_begin(int m, const double *__restrict__ inv_diag, const double *__restrict__ b,
                                    double *__restrict__ x, double *__restrict__ r, double *__restrict__ p, double *rz) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    double part = 0;
    if (i < m) x[i] = 0, r[i] = b[i], p[i] = inv_diag[i] * b[i], part = b[i] * p[i];
    add_to(rz, part);
}

extern "C" __global__ void cg_multiply(int n, int slots, const int *__restrict__ nbr, const double *__restrict__ blocks,
                                       const double *__restrict__ p, double *__restrict__ q, double *pq) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x, m = 3 * n;
    double sum = 0;
    if (i < m) {
        const int row = i % n;
#pragma unroll 4
        for (int k = 0; k < slots; k++) {
            const double *a = blocks + 3 * k * m + i, *u = p + nbr[k * n + row];
            sum += a[0] * u[0] + a[m] * u[n] + a[2 * m] * u[2 * n];
        }
        q[i] = sum;
        sum *= p[i];
    }
    add_to(pq, sum);
}

extern "C" __global__ void cg_descend(int m, const double *__restrict__ inv_diag, const double *__restrict__ p,
                                      const double *__restrict__ q, double *__restrict__ x, double *__restrict__ r,
                                      double *rz, const double *pq) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    double part = 0;
    if (i < m) {
        const double alpha = rz[0] / pq[0], left = r[i] - alpha * q[i];
        x[i] += alpha * p[i], r[i] = left, part = left * inv_diag[i] * left;
    }
    add_to(rz + 1, part);
}

extern "C" __global__ void cg_turn(int m, const double *__restrict__ inv_diag, const double *__restrict__ r,
                                   double *__restrict__ p, const double *rz) {
    ROW(i, m);
    p[i] = inv_diag[i] * r[i] + rz[1] / rz[0] * p[i];
}
