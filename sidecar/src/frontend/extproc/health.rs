//! gRPC health: `liveness` always passes, and every other name means readiness. The Go picker's charts have probed it
//! under several names, and it answers to any.

use std::{convert::Infallible, time::Duration};

use futures::{StreamExt as _, stream::BoxStream};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status, codegen::Service as _};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server};

use crate::base::readiness::Readiness;

#[derive(Clone, Debug)]
pub struct Health(pub Readiness);

impl Health {
    /// Serves a connection that is for health checks only.
    pub async fn serve(self, stream: TcpStream) {
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new()).keep_alive_interval(Duration::from_secs(60));
        let _ = http.serve_connection(TokioIo::new(stream), service_fn(|request| self.clone().call(request))).await;
    }

    /// Any other service's method gets UNIMPLEMENTED.
    pub async fn call(self, request: http::Request<Incoming>) -> Result<super::grpc::Response, Infallible> {
        health_server::HealthServer::new(self).call(request).await
    }

    /// An empty pool is ready: its requests get a 503 that says why, or wait for a pod.
    fn of(&self, service: &str) -> HealthCheckResponse {
        let ready = self.0.obstacle().is_none();
        let status = if ready || service == "liveness" { ServingStatus::Serving } else { ServingStatus::NotServing };
        HealthCheckResponse { status: status.into() }
    }
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        Ok(Response::new(self.of(&request.get_ref().service)))
    }

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let health = self.clone();
        let service = request.into_inner().service;
        let mut last = None;
        let news = WatchStream::new(self.0.changes()).filter_map(move |_| {
            let status = health.of(&service);
            std::future::ready((last.replace(status) != Some(status)).then_some(Ok(status)))
        });
        Ok(Response::new(news.boxed()))
    }
}
