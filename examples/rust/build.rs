fn main() -> std::io::Result<()> {
    tonic_prost_build::configure()
        .build_server(false)
        .compile_protos(&["../../protos/stagemesh/v1/mesh.proto"], &["../../protos"])
}
