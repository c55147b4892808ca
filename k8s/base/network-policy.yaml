# Callers, Prometheus among them, are in this namespace or in one labelled dien-client=true.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dien
spec:
  podSelector:
    matchLabels: {app: dien}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {dien-client: "true"}
      ports:
        - port: http
