bevatron_layer(backend USES tensor)
